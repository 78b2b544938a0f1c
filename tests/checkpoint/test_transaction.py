"""A load that fails in any part changes nothing, and both containers hold the same tree."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from pinned_runs import AFTER, BEFORE, RUNS, build, figures, train

from helpers import assert_identical, everything
from updaters._run.checkpoints import folder_parts

PARTS = [*build(0)._run.parts(per_rank=False)]


def two_runs():
    """The source is in the middle of a window, and has trained a layer that the target has frozen."""

    def frozen(model):
        model[0].requires_grad_(False)
        return model

    source = train(build(0, **RUNS["folder"]), BEFORE)
    return source, *(train(build(1, frozen, **RUNS["folder"]), BEFORE[:3]) for _ in range(2))


def load(target, source, container, folder):
    if container == "state":
        target.load_state_dict(source.state_dict())
    else:
        source.save(folder)
        target.load(folder)


def assert_untouched(target, twin):
    assert_identical(everything(target), everything(twin))
    assert_identical(figures(train(target, AFTER)), figures(train(twin, AFTER)))


@pytest.mark.parametrize(
    ("container", "key"),
    [*(("state", key) for key in PARTS), *(("folder", key) for key in ("model", "ties", "trained", "options", *PARTS))],
)
def test_a_failure_after_each_parts_check(container, key, monkeypatch, tmp_path):
    source, target, twin = two_runs()
    parts = folder_parts(target._run, None)
    cls, check = type(parts[key]), type(parts[key]).check

    def failing(part, saved, loading):
        commit = check(part, saved, loading)
        if saved is loading.tree[key]:
            raise OSError("no room")
        return commit

    monkeypatch.setattr(cls, "check", failing)
    with pytest.raises(ValueError, match=r"no room.*Nothing was loaded"):
        load(target, source, container, tmp_path)
    assert_untouched(target, twin)


def refuse(*_):
    raise RuntimeError("refused")


def refuse_new_weights(updater):
    old = updater.model[3].weight.detach().clone()
    updater.model.register_load_state_dict_post_hook(lambda x, _: None if torch.equal(x[3].weight, old) else refuse())


USERS_CODE = {
    "the model's hook": refuse_new_weights,
    "the EMA's hook": lambda updater: updater.ema.register_load_state_dict_post_hook(refuse),
    "an optimizer's hook": lambda updater: updater.optimizer[1].register_load_state_dict_post_hook(refuse),
    "a transform": lambda updater: setattr(updater.transforms[0], "load_state_dict", refuse),
}


@pytest.mark.parametrize(
    ("container", "code"),
    [(x, code) for code in USERS_CODE for x in ("folder", "state") if x == "folder" or "model" not in code],
)
def test_a_refusal_by_the_users_code(container, code, tmp_path):
    source, target, twin = two_runs()
    USERS_CODE[code](target)
    with pytest.raises(ValueError, match=r"refused.*Nothing was loaded"):
        load(target, source, container, tmp_path)
    assert_untouched(target, twin)


def test_a_folder_and_a_state_have_the_same_keys_and_names(tmp_path):
    updater = train(build(0, **RUNS["folder"]), BEFORE)
    updater.save(tmp_path)
    state, stored = updater.state_dict()["updater"], dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    sections = {key.removeprefix("index.") for key in stored if key.startswith("index.")}
    assert sections - set(state) == {"model", "ties", "trained", "options", "random", "optimizers", "grad_scaler"}
    assert {f"masters.{name}" for name in state["masters"]} == {key for key in stored if key.startswith("masters.")}
    assert set(state["parameters"]) <= set(updater.export_weights())
