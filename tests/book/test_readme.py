import re

from tests.processes import ROOT
from trainstep.experiments import load_records

README = (ROOT / "README.md").read_text(encoding="utf-8")


def figures(name):
    return load_records(name)[0]["figures"]


def test_the_example_trains_within_its_cap():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], namespace)
    assert namespace["table"](namespace["ids"]).norm(dim=1).max() <= 1 + 1e-6


def test_links_lead_to_files():
    links = re.findall(r'(?:\]\(|src=")([^):"]+)[)"]', README)
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


def test_the_headline_figures_are_the_recorded_ones():
    full, short = figures("multi30k-full")["test"], figures("multi30k-short")
    speed = figures("training-speed")["tokens_per_second"]["float32"]
    stock, _, ours = (rate["median"] for rate in speed.values())
    loss = {row["loss"]: row for row in figures("chunked-loss")["rivals"] if not row["chunk_size"]}
    faster = loss["plain"]["seconds"]["median"] / loss["ours"]["seconds"]["median"]
    smaller = loss["ours"]["peak_bytes"] / loss["plain"]["peak_bytes"]
    largest = {
        row["method"]: sum(row["test"]) / len(row["test"])
        for row in figures("large-batches")["runs"]
        if row["batch_size"] == 8192
    }
    adam = figures("adam-kernel")["cases"]["uniform"]["seconds"]
    lars, lamb = figures("lars-kernel")["seconds"], figures("lars-kernel")["lamb"]["seconds"]

    def over(times, first, second):
        return f"{times[first]['median'] / times[second]['median']:.1f} times"

    assert over(adam, "FBGEMM", "fused") == "1.0 times"
    expected = [
        f"{over(adam, 'torch SparseAdam', 'fused')} as fast as `torch.optim.SparseAdam`; level",
        f"{over(lars, 'timm Lars', 'fused')} as fast as timm's",
        f"{over(lars, 'fused', 'fused SGD')} the time of fused SGD",
        f"same | {over(lamb, 'timm Lamb', 'fused')} as fast as timm's",
        f"{full['lowercased']['bleu']:.1f} lower-cased, {full['cased']['bleu']:.1f} cased",
        f"{short['test']['lowercased']['bleu']:.1f} lower-cased, in {short['minutes']} minutes",
        f"{ours / stock:.1f} times the tokens",
        f"{faster:.1f} times the speed and {smaller:.0%} of the memory",
        f"{largest['LARS']:.1%}, against {largest['SGD']:.1%}",
    ]
    assert [phrase for phrase in expected if phrase not in README] == []
