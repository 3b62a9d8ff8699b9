"""Recording a function of tensors once, and replaying it fast. See docs/learner.md.

- What a trace depends on: `watching`, `snapshot`, `rehearsal` and `traces`.
- From Python to a list of operations: `tape`, with `rewrites`, `convolutions` and `precision`.
- From operations to C++: `recurrence`, `formulas`, `statements`, `fusion`, `memory`, `source` and
  `toolchain`.
- Running it: `program`, `moves`, `series` and `function`.

A new operation is one entry, in `formulas` if it is C++, or in `rewrites` if it is made of others.
"""
