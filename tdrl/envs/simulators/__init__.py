"""Each library's envs behind one interface."""
