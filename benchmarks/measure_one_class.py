"""Measure how well twelve good examples alone find defects.

    python benchmarks/measure_one_class.py DATASET... --bundle DIR

Each dataset has the folders `good` and `bad`. Every other photo is left out, as those were used for
tuning, unless `--all` is given. Each figure is the mean over random choices of the examples.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from onesdaug import Classifier, load_bundle
from onesdaug.bundle.recipe import load_recipe
from onesdaug.evaluation.fixed_set import auroc
from onesdaug.fewshot.examples import NamedExamples
from onesdaug.fewshot.heads import make_head
from onesdaug.fewshot.predictor import Predictor
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.samples import reference_pictures
from onesdaug.reports.pages import Table, markdown

EXAMPLES, DRAWS = 12, 200


def measure(
    good: np.ndarray, bad: np.ndarray, references: np.ndarray, accept: float | None
) -> np.ndarray:
    """Return the AUROC, the stated share, the good images passed and the bad ones refused."""
    settings, found = load_recipe("edge").defaults, []
    for seed in range(DRAWS):
        examples, others = np.split(np.random.default_rng(seed).permutation(good), [EXAMPLES])
        named = NamedExamples(
            examples[:, None], ["good"] * EXAMPLES, accept=accept, references=references
        )
        predictor = Predictor(make_head(settings), settings, named)
        passed, failed = (list(predictor.results(list(one[:, None]))) for one in (others, bad))
        area = auroc(*([one.novelty or 0 for one in part] for part in (passed, failed)))
        shares = [np.mean([one.unknown for one in part]) for part in (passed, failed)]
        found.append([area, predictor.fit.accept, 1 - shares[0], shares[1]])
    return 100 * np.array(found, float).mean(0)


def main() -> None:
    """Print a row for each dataset, at the default share and at 0.8."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--all", action="store_true")
    options, rows = parser.parse_args(), []
    with load_bundle(options.bundle) as bundle:
        encode = Classifier(bundle).transform
        references = encode(list(reference_pictures()))
        for path in options.datasets:
            classes, kept = load_dataset(path).classes, np.s_[:] if options.all else np.s_[1::2]
            good, bad = (encode(sorted(classes[name])[kept]) for name in ("good", "bad"))
            for accept in (None, 0.8):
                figures = measure(good, bad, references, accept)
                rows.append([path.name, *(f"{one:.1f}" for one in figures)])
    columns = ["Data", "AUROC", "Stated share", "Good passed", "Defects refused"]
    print(markdown([Table(columns, rows)]))


if __name__ == "__main__":
    main()
