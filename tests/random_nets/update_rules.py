"""The optimizers' settings, and their steps as docs/reference.md defines them."""

import math

# The epsilons are large, or a gradient that is all rounding, as that of a bias before a norm, would take whole steps.
OPTIMIZERS = {
    "SGD": {"learnRate": 0.04},
    "MomentumSGD": {"learnRate": 0.015, "momRate": 0.8},
    "NesterovSGD": {"learnRate": 0.015, "momRate": 0.8},
    "Adam": {"learnRate": 0.004, "beta1": 0.8, "beta2": 0.95, "epsilon": 1e-3},
    "AdamW": {"learnRate": 0.004, "beta1": 0.9, "beta2": 0.99, "epsilon": 1e-3, "weightDecay": 0.5},
    "AdaGrad": {"learnRate": 0.008, "epsilon": 1e-2},
    "AdaDelta": {"learnRate": 0.1, "rho": 0.9, "epsilon": 1e-4},
    "RMSProp": {"learnRate": 0.002, "factor": 0.9, "epsilon": 3e-3},
    "RMSPropGraves": {"learnRate": 0.001, "alpha": 0.9, "momRate": 0.7, "epsilon": 1e-4},
    "SMORMS3": {"learnRate": 0.004, "epsilon": 1e-5},
}


def stepOf(kind, h, lr, w, g, state, t):
    """What is added to w, for the descent direction g, in the variable's own step number t."""

    def mean(key, kept, value):
        state[key] = kept * state.get(key, 0) + (1 - kept) * value
        return state[key]

    def total(key, kept, value):
        state[key] = kept * state.get(key, 0) + value
        return state[key]

    match kind:
        case "SGD":
            return lr * g
        case "MomentumSGD":
            return total("mom", h["momRate"], lr * g)
        case "NesterovSGD":
            return h["momRate"] * total("mom", h["momRate"], lr * g) + lr * g
        case "Adam" | "AdamW":
            size = lr * math.sqrt(1 - h["beta2"] ** t) / (1 - h["beta1"] ** t)
            step = size * mean("mg", h["beta1"], g) / (mean("ms", h["beta2"], g * g).sqrt() + h["epsilon"])
            return step - lr * h.get("weightDecay", 0) * w
        case "AdaGrad":
            return lr * g / (total("h", 1, g * g).sqrt() + h["epsilon"])
        case "AdaDelta":
            step = g * ((state.get("msdx", 0) + h["epsilon"]) / (mean("msg", h["rho"], g * g) + h["epsilon"])).sqrt()
            mean("msdx", h["rho"], step * step)
            return lr * step
        case "RMSProp":
            return lr * g / (mean("ms", h["factor"], g * g).sqrt() + h["epsilon"])
        case "RMSPropGraves":
            variance = mean("ms", h["alpha"], g * g) - mean("mg", h["alpha"], g) ** 2
            return total("delta", h["momRate"], lr * g / (variance + h["epsilon"]).sqrt())
        case "SMORMS3":
            memory = state.get("mem", 1)
            mg, ms = mean("mg", memory / (1 + memory), g), mean("ms", memory / (1 + memory), g * g)
            steadiness = mg * mg / (ms + h["epsilon"])
            state["mem"] = 1 + memory * (1 - steadiness)
            return g * steadiness.clamp(max=lr) / (ms.sqrt() + h["epsilon"])
