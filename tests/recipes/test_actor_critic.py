import copy
import math

import pytest
import torch
from comparing import distance, run_main, weights

import actor_critic
from actor_critic import CLIP, GAMMA, LR, TARGET_ENTROPY, TAU, Agent, play, q_values, sample_action
from helpers import no_warning

pytestmark = no_warning

BATCHES = [play(*pair) for pair in 2 * torch.rand(8, 2, 16, 2, generator=torch.Generator().manual_seed(0)) - 1]


def new_agent():
    torch.manual_seed(0)
    return Agent(torch.device("cpu"))


def plain_loop(actor, critics, targets, log_alpha):
    both = [*critics[0].parameters(), *critics[1].parameters()]
    optimizers = [torch.optim.Adam(each, LR) for each in (both, actor.parameters(), [log_alpha])]
    for state, action, reward, next_state in BATCHES:
        alpha = log_alpha.exp().item()
        with torch.no_grad():
            next_action, log_prob = sample_action(actor, next_state)
            wanted = reward + GAMMA * (torch.min(*q_values(targets, next_state, next_action)) - alpha * log_prob)
        optimizers[0].zero_grad()
        sum((q - wanted).square().mean() for q in q_values(critics, state, action)).backward()
        torch.nn.utils.clip_grad_norm_(both, CLIP)
        optimizers[0].step()

        action, log_prob = sample_action(actor, state)
        optimizers[1].zero_grad()
        (alpha * log_prob - torch.min(*q_values(critics, state, action))).mean().backward()
        optimizers[1].step()

        log_alpha.grad = -(log_prob.detach().mean() + TARGET_ENTROPY)
        optimizers[2].step()
        for target, critic in zip(targets, critics, strict=True):
            new = critic.state_dict()
            target.load_state_dict({key: (1 - TAU) * old + TAU * new[key] for key, old in target.state_dict().items()})


def test_it_equals_the_plain_loop():
    initial, agent = new_agent(), new_agent()
    actor, critics, targets, log_alpha = copy.deepcopy((agent.actor, agent.critics, agent.targets, agent.log_alpha))
    with torch.random.fork_rng([]):
        plain_loop(actor, critics, targets, log_alpha)
    for batch in BATCHES:
        agent.update(batch)
    assert distance(weights(agent.actor), weights(actor), weights(initial.actor)) < 1e-4
    assert distance(weights(*agent.critics), weights(*critics), weights(*initial.critics)) < 1e-4
    assert distance(weights(*agent.targets), weights(*targets), weights(*initial.targets)) < 1e-4
    assert agent.log_alpha.item() == pytest.approx(log_alpha.item(), abs=1e-6)


def test_a_nan_reward_costs_the_critics_one_update():
    agent = new_agent()
    for batch in (BATCHES[0], BATCHES[1]._replace(reward=BATCHES[1].reward * math.nan), BATCHES[2]):
        agent.update(batch)
    assert (agent.critic_updater.num_updates, agent.actor_updater.num_updates) == (2, 3)
    assert weights(agent.actor, *agent.critics, *agent.targets).isfinite().all()


def test_the_program_learns(monkeypatch, capsys):
    lines = run_main(actor_critic, monkeypatch, capsys, "--steps", 150)
    first, *_, last = (float(line.split()[-1]) for line in lines)
    assert last > first + 0.2
