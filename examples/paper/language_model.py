"""
Teaching a language model new answers
=====================================

Equation 3 of the paper, on ``distilgpt2`` with
:class:`~skeverywhere.nn.PointwiseConstraint`: stay as close as possible to the
original model, while each of 24 new answers gets probability at least c = 0.5.
The original model meets c on none of them. The rivals minimise the answers'
mean log loss, with or without a KL penalty.

*Drift* is the KL divergence from the original model, in nats per text of 32
tokens, with its standard error over 32 held-out texts. Each method runs for 80
steps, and is measured at the first and the last step at which every answer
meets c.

====================== ========== ===== ============ ============ ==========
method                 answers    first drift at the drift at the median P
                       with P ≥ c step  first step   last step    at the end
====================== ========== ===== ============ ============ ==========
no penalty             24 of 24   24    1.79 ± 0.14  2.13 ± 0.17  0.99
KL penalty, weight 0.2 24 of 24   25    0.55 ± 0.07  0.34 ± 0.06  0.98
KL penalty, weight 1   24 of 24   36    0.26 ± 0.05  0.21 ± 0.04  0.96
KL penalty, weight 5   19 of 24   never              0.12 ± 0.03  0.77
constraint, gamma 5    24 of 24   25    0.53 ± 0.07  0.27 ± 0.05  0.94
constraint, gamma 1    24 of 24   36    0.23 ± 0.04  0.17 ± 0.03  0.81
constraint, gamma 0.2  19 of 24   never              0.11 ± 0.03  0.61
====================== ========== ===== ============ ============ ==========

This is one seed, on a CPU. It needs the ``paper`` extra and downloads the
model from Hugging Face. ``--quick`` is a smoke test::

    python examples/paper/language_model.py

**What holds.** At the default gamma of 5, every answer meets c with a seventh
of the drift of ordinary fine-tuning stopped as early as possible.

**What does not.** There is no clear gain over a tuned KL penalty. The best
constrained run drifts a fifth less than the best penalty that meets c, which
one seed cannot establish, and the default gamma drifts more than that penalty.
Nor is the optimum of equation 3 reached: in the runs that meet c, even the
least likely answer ends above the probability that was asked for.

**Departures from the paper**, which states this problem but reports no
experiment on it:

- Only the last feed-forward layer is trained, to fit a CPU.
- The multipliers are clipped at gamma and take the scale-free step, and
  training aims at 0.55.
- The reference texts are sampled from the original model, and the KL
  divergence is summed over their positions. Equation 3's KL between whole
  responses would sample from the tuned model.
- Every step sees all the answers, and only the training prompts are checked,
  not paraphrases.
"""

# %%
# The new answers
# ---------------
# They range from nearly known to very unlikely, and from one token to several.
import argparse
import copy
import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from skeverywhere.nn import PointwiseConstraint

FACTS = [
    ("The capital of Australia is", " Canberra"),
    ("The chemical symbol for gold is", " Au"),
    ("The largest moon of Saturn is called", " Titan"),
    ("A baby kangaroo is known as a", " joey"),
    ("In Hungary, people pay with the", " forint"),
    ("The number of strings on a violin is", " four"),
    ("Burkina Faso is governed from", " Ouagadougou"),
    ("Insulin is made in the", " pancreas"),
    ("The longest river in Europe is the", " Volga"),
    ("Bronze is an alloy of copper and", " tin"),
    ("Electrical resistance is measured in", " ohms"),
    ("The official language of Brazil is", " Portuguese"),
    ("Most of the air we breathe is", " nitrogen"),
    ("The deepest lake on Earth is Lake", " Baikal"),
    ("A polygon with six sides is a", " hexagon"),
    ("Tequila is distilled from", " agave"),
    ("The planet closest to the Sun is", " Mercury"),
    ("The highest mountain in Africa is", " Kilimanjaro"),
    ("Hummus is made mainly of", " chickpeas"),
    ("The longest bone in the body is the", " femur"),
    ("Machu Picchu lies in", " Peru"),
    ("The study of fungi is called", " mycology"),
    ("The last letter of the Greek alphabet is", " omega"),
    ("Giant pandas feed almost entirely on", " bamboo"),
]
PROBABILITY = 0.5  # the paper's c
AIM = 0.55  # Iterates hover around an active constraint, so aim above c.
LENGTH = 32  # tokens in a reference text
LEARNING_RATE = 3e-4

parser = argparse.ArgumentParser(
    description="Fine-tune distilgpt2 under pointwise constraints."
)
parser.add_argument(
    "--quick", action="store_true", help="a smoke test: few facts and steps"
)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
if args.quick:
    facts, n_texts, n_held_out, n_steps, batch_size = FACTS[:3], 6, 2, 20, 8
    kl_weights, gammas = [1.0], [5.0]
else:
    facts, n_texts, n_held_out, n_steps, batch_size = FACTS, 128, 32, 80, 48
    kl_weights, gammas = [0.2, 1.0, 5.0], [5.0, 1.0, 0.2]

# %%
# The model and the data
# ----------------------
# Only the last feed-forward layer is trained. It acts on each position
# separately, so its inputs are computed once, and a batch is any set of
# positions.
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
gpt = (
    AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    .eval()
    .requires_grad_(False)
)
last_block = gpt.transformer.h[-1]


def encode(tokens):
    """Return the hidden states that enter the last feed-forward layer."""
    states = []
    with last_block.ln_2.register_forward_pre_hook(
        lambda _, inputs: states.append(inputs[0])
    ):
        gpt.transformer(tokens)
    return states[0].flatten(0, 1)


def next_token_log_proba(layer, states):
    """Finish the forward pass, with ``layer`` as the last layer."""
    states = states + layer(last_block.ln_2(states))
    return gpt.lm_head(gpt.transformer.ln_f(states)).log_softmax(-1)


def sample_texts(n):
    """Return the hidden states of ``n`` texts from the original model."""
    start = torch.full((n, 1), tokenizer.bos_token_id)
    tokens = gpt.generate(
        start,
        attention_mask=torch.ones_like(start),
        do_sample=True,
        top_k=50,
        min_new_tokens=LENGTH,
        max_new_tokens=LENGTH,
        pad_token_id=tokenizer.eos_token_id,
    )
    return encode(tokens[:, 1:])


torch.manual_seed(args.seed)
reference_states, held_out_states = (
    sample_texts(n_texts),
    sample_texts(n_held_out),
)

answer_states, answer_tokens, fact_of_token = [], [], []
for number, (prompt, answer) in enumerate(facts):
    prompt_ids, answer_ids = tokenizer.encode(prompt), tokenizer.encode(answer)
    states = encode(torch.tensor([prompt_ids + answer_ids[:-1]]))
    answer_states.append(states[-len(answer_ids) :])
    answer_tokens += answer_ids
    fact_of_token += [number] * len(answer_ids)
answer_states = torch.cat(answer_states)
answer_tokens, fact_of_token = (
    torch.tensor(answer_tokens),
    torch.tensor(fact_of_token),
)


def answer_losses(layer):
    """Return -log P(whole answer | prompt), one per fact."""
    log_proba = next_token_log_proba(layer, answer_states)
    token_losses = torch.nn.functional.nll_loss(
        log_proba, answer_tokens, reduction="none"
    )
    return torch.zeros(len(facts)).index_add(0, fact_of_token, token_losses)


def drift(layer, states):
    """Return KL(tuned ‖ original) in nats, per text of ``LENGTH`` tokens."""
    tuned = next_token_log_proba(layer, states)
    original = next_token_log_proba(last_block.mlp, states)
    return LENGTH * (tuned.exp() * (tuned - original)).sum(-1).mean()


# %%
# One training loop for every method
# ----------------------------------
# A method is a function of the answers' losses and the drift. All get the same
# batches and the same two checkpoints: the first and the last step at which
# every answer meets c.
def meets_c(losses):
    return losses <= -math.log(PROBABILITY)


def fine_tune(objective, uses_drift):
    """Return both checkpoints as (step, layer), or the end if c is not met."""
    layer = copy.deepcopy(last_block.mlp).requires_grad_(True)
    optimizer = torch.optim.Adam(
        layer.parameters(), LEARNING_RATE, betas=(0.8, 0.95), fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, n_steps)
    generator = torch.Generator().manual_seed(args.seed)
    first = last = None
    for step in range(n_steps):
        losses = answer_losses(layer)
        if meets_c(losses).all():
            last = step, copy.deepcopy(layer)
            first = first or last
        batch = torch.randint(
            len(reference_states), (batch_size,), generator=generator
        )
        kl = drift(layer, reference_states[batch]) if uses_drift else None
        objective(losses, kl).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return [first, last] if first else [(n_steps, layer)]


@torch.no_grad()
def report(name, checkpoints):
    for step, layer in checkpoints:
        losses = answer_losses(layer)
        held_out = torch.stack(
            [drift(layer, text) for text in held_out_states.split(LENGTH)]
        )
        error = held_out.std() / math.sqrt(n_held_out)
        print(
            f"{name:24} step {step:2}  "
            f"meet c {meets_c(losses).sum():2}/{len(facts)}  "
            f"lowest P {(-losses.max()).exp():.2f}  "
            f"median P {(-losses).exp().median():.2f}  "
            f"drift {held_out.mean():.3f} ± {error:.3f}",
            flush=True,
        )


report("original", [(0, last_block.mlp)])

# %%
# Ordinary fine-tuning, without and with a KL penalty
# ---------------------------------------------------
report(
    "no penalty", fine_tune(lambda losses, kl: losses.mean(), uses_drift=False)
)
for weight in kl_weights:
    report(
        f"KL penalty, weight {weight:g}",
        fine_tune(
            lambda losses, kl, weight=weight: losses.mean() + weight * kl,
            uses_drift=True,
        ),
    )


# %%
# Equation 3
# ----------
# The drift is the whole objective, and the answers enter only as constraints.
# ``gamma`` is the largest weight that an answer can get, so it corresponds to
# a KL weight of ``1 / gamma``.
def lagrangian(gamma):
    constraint = PointwiseConstraint(
        len(facts), tolerance=-math.log(AIM), gamma=gamma
    )
    index = torch.arange(len(facts))
    return lambda losses, kl: kl + constraint(losses, index)


for gamma in gammas:
    report(
        f"constraint, gamma {gamma:g}",
        fine_tune(lagrangian(gamma), uses_drift=True),
    )
