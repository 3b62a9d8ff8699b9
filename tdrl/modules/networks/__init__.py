"""Actors, critics and encoders, and the layers that they are made of."""
