"""From a name, a factory or an instance to independent simulators."""
