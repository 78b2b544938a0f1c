"""Soft actor-critic: three updaters, for two critics, an actor and a temperature that belongs to no module.

python recipes/actor_critic.py
"""

import argparse
import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus

from updaters import create_updater, resolve_device

STATE = ACTION = 2
GAMMA, TAU, LR, CLIP, TARGET_ENTROPY = 0.9, 0.02, 3e-3, 1.0, -ACTION


class Transitions(NamedTuple):
    state: Tensor
    action: Tensor
    reward: Tensor
    next_state: Tensor


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


def sample_action(actor: nn.Module, state: Tensor) -> tuple[Tensor, Tensor]:
    """An action from a Gaussian that tanh squashes, and its log-probability."""
    mean, log_std = actor(state).chunk(2, dim=1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
    raw = normal.rsample()
    log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))
    return raw.tanh(), (normal.log_prob(raw) - log_slope).sum(1, keepdim=True)


def q_values(critics: list[nn.Module], state: Tensor, action: Tensor) -> list[Tensor]:
    return [critic(torch.cat([state, action], dim=1)) for critic in critics]


class Agent:
    def __init__(self, device: torch.device) -> None:
        self.actor = mlp(STATE, 2 * ACTION).to(device)
        self.critics = [mlp(STATE + ACTION, 1).to(device) for _ in range(2)]
        self.targets = [copy.deepcopy(critic).requires_grad_(False) for critic in self.critics]
        self.log_alpha = torch.tensor(-1.0, device=device, requires_grad=True)

        both = [parameter for critic in self.critics for parameter in critic.parameters()]
        # A list of modules shares one norm, one clip and one decision to skip.
        self.critic_updater = create_updater(self.critics, torch.optim.Adam(both, LR), clip_value=CLIP)
        self.actor_updater = create_updater(self.actor, torch.optim.Adam(self.actor.parameters(), LR))
        self.alpha_updater = create_updater(None, torch.optim.Adam([self.log_alpha], LR))

    def update(self, batch: Transitions) -> None:
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            next_action, next_log_prob = sample_action(self.actor, batch.next_state)
            next_value = torch.minimum(*q_values(self.targets, batch.next_state, next_action)) - alpha * next_log_prob
            wanted = batch.reward + GAMMA * next_value
        first, second = q_values(self.critics, batch.state, batch.action)
        # A NaN reward skips this update. In a plain loop it would reach the critics, and then all the rest.
        self.critic_updater.apply(mse_loss(first, wanted) + mse_loss(second, wanted))

        action, log_prob = sample_action(self.actor, batch.state)
        actor_loss = (alpha * log_prob - torch.minimum(*q_values(self.critics, batch.state, action))).mean()
        # This loss reaches the actor through the critics. `inputs=` leaves their gradients alone,
        # so they need not be frozen and thawed around it.
        self.actor_updater.apply(actor_loss, inputs=list(self.actor.parameters()))

        self.alpha_updater.apply(-self.log_alpha * (log_prob.detach() + TARGET_ENTROPY).mean())

        # The next update reads the targets, so they move here. As an `ema=` they could trail by one on a GPU.
        with torch.no_grad():
            for target, critic in zip(self.targets, self.critics, strict=True):
                for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
                    slow.lerp_(fast, TAU)


def play(state: Tensor, action: Tensor) -> Transitions:
    """The environment: a point in a square, which is rewarded for moving to the centre. No episode ends."""
    next_state = (state + action / 2).clamp(-1, 1)
    return Transitions(state, action, -next_state.norm(dim=1, keepdim=True), next_state)


def main() -> None:
    parser = argparse.ArgumentParser(description="Teach a point to move to the centre of a square.")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = resolve_device()
    agent = Agent(device)
    for step in range(args.steps):
        state, action = 2 * torch.rand(2, 128, STATE, device=device) - 1  # In place of a replay buffer.
        agent.update(play(state, action))
        if step % 100 == 0 or step == args.steps - 1:
            with torch.no_grad():
                reward = play(state, sample_action(agent.actor, state)[0]).reward.mean()
            print(f"step {step}: reward {reward.item():.3f}")


if __name__ == "__main__":
    main()
