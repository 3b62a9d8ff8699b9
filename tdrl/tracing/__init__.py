"""Recording a function of tensors once, and replaying it fast. See docs/learner.md."""
