"""Finding what no space declares: costs, masks, goals and lasting state."""
