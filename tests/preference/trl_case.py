"""The records and the policy of the comparison with TRL. The reference is the tiny Llama of `tests/pretrained`."""

import numpy as np

BETA = 0.3
PAIRS = [
    {"prompt": "the sky is", "chosen": " blue today.", "rejected": " a kettle."},
    {"prompt": "1 and 1 is", "chosen": " 2", "rejected": " 10 or so. i think."},
    {"prompt": "say hello.", "chosen": " hello there. how are you.", "rejected": " no"},
    {"prompt": "a", "chosen": " cat sat", "rejected": " cat sits"},
    {"prompt": "which way is north from here", "chosen": " up", "rejected": " down"},
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if label else "rejected"], "label": label}
    for pair, label in zip(PAIRS, (True, False, True, True, False), strict=True)
]


def policy(reference):
    """Return one tensor of the policy, given that of the reference in float32."""
    return (reference * (0.9 + 0.1 * np.sin(np.arange(reference.size)).reshape(reference.shape))).astype("float32")
