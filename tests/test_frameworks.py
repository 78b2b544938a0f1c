"""The examples of docs/moving-over.md, in the real libraries, against a plain torch loop."""

import copy
import os
import re
import sys
import warnings
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.functional import mse_loss

from programs import ROOT
from updaters import SkipSpikes, UpdaterWarning

# The page's code by heading. The sections that are no framework's are shared.
SECTIONS = {
    text.splitlines()[0]: text for text in re.split(r"^#+ ", (ROOT / "docs/moving-over.md").read_text(), flags=re.M)[1:]
}
# The usual eps would blow up the rounding noise in the gradient of attention's key bias, which is 0.
OPTIMIZERS = {"AdamW": partial(torch.optim.AdamW, eps=1e-4), "SGD": torch.optim.SGD}
LOOP, LINEAR, FIELDS = "for epoch in range(2):", "torch.nn.Linear(8, 1)", "accum_steps=4,"


def code(heading, language="python"):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", SECTIONS[heading], re.S | re.M))


@dataclass
class Example:
    """A section, and the edits of its text that a user would make for each purpose."""

    heading: str
    library: str
    always: dict
    mixed: dict
    half: dict
    stop: dict = field(default_factory=lambda: {LOOP: "for epoch in range(1):"})
    resume: dict | None = None

    def run(self, *edits):
        pytest.importorskip(self.library)
        text = code("Inside a framework") + code("When the framework has the loop") + code(self.heading)
        for edit in (self.always, *edits):
            for old, new in edit.items():
                assert old in text
                text = text.replace(old, new)
        torch.manual_seed(0)
        names = {"starts": [], "weights": weights, "OPTIMIZERS": OPTIMIZERS}
        # Each run keeps the weights that it started from, for the plain loop.
        text = text.replace("def optimize(model):\n", "def optimize(model):\n    starts.append(weights(model))\n")
        exec(compile(text, self.heading, "exec"), names)
        names.setdefault("updater", getattr(names["model"], "updater", None))
        return names


def weights(model):
    return [each.detach().clone() for each in model.parameters()]


def resuming(line):
    return {LOOP: f"{line.strip()}\nfor epoch in range(1):"}


HALF_BY_HAND = {LINEAR: f"{LINEAR}.bfloat16()", "torch.randn(40, 8)": "torch.randn(40, 8).bfloat16()"}
MIXED_BY_UPDATER = {FIELDS: f"{FIELDS} precision='bf16-mixed',"}
EXAMPLES = {
    "lightning": Example(
        "Lightning",
        "lightning",
        always={"Trainer(": "Trainer(accelerator='cpu', logger=False, enable_progress_bar=False, "},
        mixed={"Trainer(": "Trainer(precision='bf16-mixed', "},
        half={"Trainer(": "Trainer(precision='bf16-true', "},
        stop={"max_epochs=2": "max_epochs=1"},
        resume={"fit(model, loader)": "fit(model, loader, ckpt_path='checkpoints/epoch=0-step=3.ckpt')"},
    ),
    "trainer": Example(
        "The Hugging Face `Trainer`",
        "transformers",
        always={
            '"out",': '"out", use_cpu=True, train_sampling_strategy="sequential", save_steps=2,',
            # The Trainer would count the first label among a window's tokens, though nothing predicts it.
            '"labels": tokens': '"labels": tokens.masked_fill(torch.arange(6) == 0, -100)',
            "n_head=1": "n_head=1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0",
        },
        mixed={'"out",': '"out", bf16=True,'},
        half={".to(args.device)": ".to(args.device, torch.bfloat16)"},
        stop={},
        resume={"train()": "train(resume_from_checkpoint='out/checkpoint-2')"},
    ),
    "fabric": Example(
        "Fabric",
        "lightning",
        always={"= Fabric(": "= Fabric(accelerator='cpu', "},
        mixed=MIXED_BY_UPDATER,
        half={"= Fabric(": "= Fabric(precision='bf16-true', "},
        resume=resuming(code("Fabric", "py")),
    ),
    "accelerate": Example(
        "Accelerate",
        "accelerate",
        always={"Accelerator()": "Accelerator(cpu=True)"},
        mixed=MIXED_BY_UPDATER,
        half=HALF_BY_HAND,
        resume=resuming(code("Accelerate", "py")),
    ),
    "hydra": Example(
        "Hydra",
        "hydra",
        always={},
        mixed={"  accum_steps: 4\n": "  accum_steps: 4\n  precision: bf16-mixed\n"},
        half=HALF_BY_HAND,
        stop={
            "for epoch in range(2):": "for epoch in range(1):",
            "    updater.flush()\n": "    updater.flush()\n"
            "torch.save((model.state_dict(), updater.state_dict()), 'last.pt')\n",
        },
        resume=resuming("a, b = torch.load('last.pt'); model.load_state_dict(a); updater.load_state_dict(b)"),
    ),
}


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    """No example may get a warning of ours, and Accelerate's process-wide state does not outlive a test."""
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(), mock.patch.dict(os.environ):
        warnings.simplefilter("ignore")  # The frameworks' advice on workers and loggers.
        warnings.simplefilter("error", UpdaterWarning)
        yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def plain_loop(name, ran, kind, precision):
    """The same run with torch alone, on float32 copies of the weights. Returns them, and whether each was clipped."""
    if name == "trainer":
        model = type(ran["model"])(copy.deepcopy(ran["model"].config))
        batches, limit = torch.stack([each["input_ids"] for each in ran["texts"]]).split(8), 0.35
    else:
        model, batches, limit = torch.nn.Linear(8, 1), list(ran["loader"]), 4.0
    dtype = torch.bfloat16 if precision == "half" else torch.float32
    model.to(dtype)
    masters = [each.float().clone() for each in ran["starts"][0]]
    optimizer = OPTIMIZERS[kind](masters, lr=0.1)
    scheduler, clipped = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=6), []
    for window in [batches[:4], batches[4:8], batches[8:]] * 2:
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)
            master.grad = torch.zeros_like(master)
        for batch in window:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "mixed"):
                if name == "trainer":
                    loss = model(batch, labels=batch).loss
                else:
                    loss = mse_loss(model(batch[0].to(dtype)).float(), batch[1].to(dtype).float())
            for master, gradient in zip(masters, torch.autograd.grad(loss, list(model.parameters())), strict=True):
                master.grad += gradient.float() / (4 if name == "lightning" else len(window))
        clipped.append(torch.nn.utils.clip_grad_norm_(masters, limit).item() > limit)
        optimizer.step()
        scheduler.step()
    return masters, clipped


def flat(tensors):
    return torch.cat([each.detach().float().flatten() for each in tensors])


def edits_for(example, precision):
    return {} if precision == "float32" else getattr(example, precision)


@pytest.mark.parametrize(
    ("optimizer", "precision", "tolerance"),
    [("AdamW", "float32", 1e-4), ("SGD", "float32", 1e-4), ("SGD", "mixed", 1e-4), ("SGD", "half", 0.03)],
)
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_ends_at_the_weights_of_a_plain_loop(name, optimizer, precision, tolerance):
    """SGD shows a gradient of the wrong size, which AdamW would hide."""
    ran = EXAMPLES[name].run({"torch.optim.AdamW": f"OPTIMIZERS[{optimizer!r}]"}, edits_for(EXAMPLES[name], precision))
    expected, clipped = plain_loop(name, ran, optimizer, precision)
    error = (flat(ran["model"].parameters()) - flat(expected)).norm() / (flat(expected) - flat(ran["starts"][0])).norm()
    assert error < tolerance
    assert set(clipped) == {True, False}
    assert (ran["updater"].num_updates, ran["updater"].report().clipped) == (6, sum(clipped))
    assert steps_counted(ran) == 6
    assert bool(ran["updater"].state_dict()["updater"]["masters"]) == (precision == "half")


def steps_counted(ran):
    trainer = ran.get("trainer")
    if trainer is None:
        return ran["scheduler"].last_epoch
    return trainer.global_step if hasattr(trainer, "global_step") else trainer.state.global_step


@pytest.mark.parametrize("precision", ["float32", "half"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_resumed_run_ends_at_the_same_bits(name, precision):
    example = EXAMPLES[name]
    edits = edits_for(example, precision)
    example.run(edits, example.stop)
    resumed, unbroken = example.run(edits, example.resume), example.run(edits)
    assert torch.equal(flat(resumed["model"].parameters()), flat(unbroken["model"].parameters()))
    assert (resumed["updater"].num_updates, steps_counted(resumed)) == (6, 6)
    assert resumed["updater"].report().updates < 6


@pytest.mark.parametrize(
    ("name", "spoil", "schedule"),
    [
        ("lightning", "loader.dataset[0][1].fill_(torch.nan)", 4),
        (
            "trainer",
            "model.lm_head.weight.register_hook(lambda x: x * (1 if trainer.state.global_step % 3 else torch.nan))",
            6,
        ),
    ],
    ids=["lightning", "trainer"],
)
def test_the_framework_counts_a_skipped_update_and_the_updater_does_not(name, spoil, schedule):
    ran = EXAMPLES[name].run({"\ntrainer = ": f"\n{spoil}\ntrainer = "})
    assert (steps_counted(ran), ran["updater"].num_updates) == (6, 4)
    assert (ran["updater"].scheduler or ran["scheduler"]).last_epoch == schedule
    assert flat(ran["model"].parameters()).isfinite().all()


def test_lightning_neither_counts_nor_saves_under_manual_optimization(tmp_path):
    ran = EXAMPLES["lightning"].run(
        {
            "        self.net =": "        self.automatic_optimization = False\n        self.net =",
            "return mse_loss(self.net(inputs), targets)": "self.updater.apply(mse_loss(self.net(inputs), targets))",
            "return UpdaterAsOptimizer(self.updater)": "return optimizer",
            "accumulate_grad_batches=4": "max_steps=3",
        }
    )
    assert (ran["updater"].num_updates, steps_counted(ran), list(tmp_path.rglob("*.ckpt"))) == (20, 0, [])


def test_fabric_refuses_apply_under_its_own_mixed_precision():
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        EXAMPLES["fabric"].run({"= Fabric(": "= Fabric(precision='bf16-mixed', "})


def test_hydra_builds_the_transforms_and_can_hand_the_updater_on():
    ran = EXAMPLES["hydra"].run()
    assert list(map(type, ran["updater"].transforms)) == [SkipSpikes]
    loop = ran["instantiate"]({"_target_": "builtins.dict"}, _partial_=True)(updater=ran["updater"])
    assert loop["updater"] is ran["updater"]


def test_every_example_of_the_page_runs_here():
    shared = {"Inside a framework", "When the framework has the loop"}
    assert {each for each in SECTIONS if code(each)} == shared | {each.heading for each in EXAMPLES.values()}
