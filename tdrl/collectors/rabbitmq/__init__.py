"""Collecting on other machines through a RabbitMQ broker. See docs/distributed.md."""
