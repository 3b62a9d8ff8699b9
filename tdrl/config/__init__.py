"""Settings as data: their ranges, their presets and `config.json`."""
