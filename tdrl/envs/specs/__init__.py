"""Reading what an env observes and takes, and which entries a policy is given."""
