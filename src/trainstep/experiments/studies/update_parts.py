"""Smoothing, clipping and weight decay, each taken out of a translation run in turn.

They are meant for runs that read their data many times. So that minutes suffice for that, the
corpus is a twentieth of Multi30k.
"""

import math
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import torch

from trainstep.data import Corpus, load_multi30k, update_batches
from trainstep.experiments.registry import RunConfig
from trainstep.transformer import Transformer
from trainstep.translation import Learner, Recipe, Translator, bleu, mean_loss
from trainstep.translation.preparation import learn_tokenizer

SIZE = Recipe(vocab_size=1000, width=64, feed_forward=128, layers=1, precision="float32")
RECIPE = replace(SIZE, dropout=0.1, steps=500, batch_tokens=700, warmup=60, lr=1e-2)
PAIRS, SEEDS = 1450, tuple(range(10))
WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": {},
    "smoothing": {"label_smoothing": 0.0},
    "clipping": {"clip_norm": math.inf},
    "weight decay": {"weight_decay": 0.0},
}


def run(setting: RunConfig) -> dict[str, Any]:
    recipe = replace(RECIPE, width=8, steps=1) if setting.tiny else RECIPE
    seeds = SEEDS[:1] if setting.tiny else SEEDS
    text, validation = load_multi30k("train"), load_multi30k("validation")
    text = text.select(range(min(PAIRS, len(text))))
    tokenizer = learn_tokenizer(text, recipe.vocab_size)
    corpus, held_out = (Corpus.from_text(each, tokenizer) for each in (text, validation))

    def trial(recipe: Recipe) -> dict[str, float]:
        torch.manual_seed(recipe.seed)
        model = Transformer(recipe.model_config(len(tokenizer))).to(setting.device)
        learner = Learner(model, recipe)
        stream = update_batches(corpus, recipe.batch_tokens, seed=recipe.seed)
        updates = [learner.update(batches) for batches in islice(stream, recipe.steps)]
        translations = Translator(model, tokenizer).translate(
            validation.source, 1, on_cut=lambda *_: None, on_unknown=lambda *_: None
        )
        return {
            "loss": round(mean_loss(model, held_out), 3),
            "bleu": round(bleu(translations, validation.target).score, 2),
            "clipped_updates": sum(update.grad_norm > recipe.clip_norm for update in updates),
            "epochs": round(sum(update.tokens for update in updates) / len(corpus.target.ids), 1),
        }

    runs = {
        part: [trial(replace(recipe, seed=seed, **change)) for seed in seeds]
        for part, change in WITHOUT.items()
    }
    return {"seeds": list(seeds), "recipe": asdict(recipe), "pairs": len(text), "without": runs}
