"""A failure here names a private part of torch, tensordict or TorchRL that an upgrade changed."""

import torch
from tensordict import TensorDict, TensorDictParams
from torch import nn
from torch.distributions import Distribution
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tdrl.internals import compiler as internals
from tests import stock_losses


def test_hooks_are_where_the_snapshot_looks():
    module, tensor = nn.Linear(1, 1), torch.ones(1, requires_grad=True)
    for kind in "forward_pre", "forward", "full_backward_pre", "full_backward":
        getattr(module, f"register_{kind}_hook")(print)
    tensor.register_hook(print)
    tensor.register_post_accumulate_grad_hook(print)
    assert all(vars(module)[name] for name in internals.MODULE_HOOKS), "a module's hooks moved"
    assert all(getattr(tensor, name) for name in internals.TENSOR_HOOKS), "a tensor's hooks moved"
    with register_module_forward_hook(print):
        assert any(internals.GLOBAL_MODULE_HOOKS), "the hooks on all modules moved"
    assert set(internals.MODULE_CONTENTS) <= internals.MODULE_BOOKKEEPING, "a module's dicts moved"


def test_an_optimisers_hooks_and_its_schedulers_wrapper_are_recognised(recwarn):
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    assert not internals.has_step_hooks(optimizer)
    for register in register_optimizer_step_pre_hook, optimizer.register_step_post_hook:
        with register(print):
            assert internals.has_step_hooks(optimizer), "an optimiser's hooks moved"
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert internals.is_schedulers_wrapper(optimizer.step, optimizer), "schedulers wrap step anew"
    internals.mark_as_stepped(optimizer)
    scheduler.step()
    assert not recwarn.list, "schedulers tell in another way whether the optimiser has stepped"


def test_a_losss_own_hook_and_its_updaters_tensors_are_found():
    _, loss, updater = stock_losses.build("dqn")
    hooks = [hook for name in internals.MODULE_HOOKS for hook in vars(loss)[name].values()]
    assert hooks == [internals.HARMLESS_HOOK], "LossModule has other hooks of its own"
    sources = [id(source) for _, source in internals.target_pairs(updater)]
    assert set(sources) == set(map(id, loss.parameters())), "an updater keeps its tensors elsewhere"


def test_a_tensordicts_entries_are_found():
    entries = TensorDict(x=torch.ones(1))
    for holder in entries, TensorDictParams(entries):
        found = vars(holder)[internals.entries_attribute(holder)]
        assert list(found.keys()) == ["x"], "a tensordict keeps its entries elsewhere"


def test_a_dispatch_mode_sees_item_and_can_be_left():
    seen, x = [], torch.ones(())

    class Noting(internals.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    with Noting():
        bool(x)
        with internals.outside_the_recording():
            x.neg()
    assert seen == [internals.READS_A_NUMBER], "Python reads a tensor's value in another way"
    assert [argument.name for argument in internals.schema(seen[0])] == ["self"]
    assert internals.get_decompositions([torch.ops.aten.mse_loss]), "torch's decompositions moved"


def test_a_guard_notices_each_change_of_a_layout():
    for change in (
        lambda x: x.t_(),
        lambda x: x.resize_(1, 2),
        lambda x: x.requires_grad_(),
        lambda x: setattr(x, "data", x.double()),
    ):
        tensors = [torch.ones(3), torch.ones(2, 2)]
        holds = internals.layout_guard(tensors)
        tensors[1].add_(1)
        assert holds()
        with torch.no_grad():
            change(tensors[1])
            assert not holds(), "dynamo's guards check less than they did"


def test_normal_numbers_are_the_same_whole_as_in_parts():
    sizes = [internals.NORMALS_AT_A_TIME * count for count in (1, 48, 3, 5000)]
    torch.manual_seed(0)
    parts = torch.cat([torch.randn(size) for size in sizes])
    torch.manual_seed(0)
    assert torch.randn(sum(sizes)).equal(parts), "randn takes its numbers in another way"


def test_the_remaining_helpers():
    tensors = [torch.zeros(())]
    internals.copy_each(tensors, [torch.ones(())])
    assert tensors == [1], "the operations on lists of tensors changed"
    before = internals.validates_distributions()
    Distribution.set_default_validate_args(not before)
    after = internals.validates_distributions()
    Distribution.set_default_validate_args(before)
    assert after != before, "distributions keep their default for validation elsewhere"
