import math
import re
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autoprec.hardware.devices import Hardware
from autoprec.jobs.options import Method
from autoprec.jobs.results import (
    CandidateRow,
    Curves,
    Evidence,
    Performance,
    TrialSummary,
    TuneResult,
)
from autoprec.recipes.recipe import Recipe
from autoprec.reporting.html import report_html
from autoprec.reporting.snippets import FRAMEWORKS, snippet
from autoprec.verdict.findings import Fault, Finding
from autoprec.verdict.runs import Run

RECIPE = Recipe(precision="fp16-mixed", keep_fp32=("attn",))
COST = Performance(
    speed_source="estimated",
    step_ms=5,
    speedup=2,
    memory_bytes=2**20,
    memory_source="estimated",
    reduced_share=0.9,
)
REFERENCE = Run(
    recipe=Recipe(), seed=0, steps=3, train_losses=(3, 2, 1), validation=((0, 3), (3, 1))
)
RUN = REFERENCE.replace(recipe=RECIPE, validation=((0, 3), (3, 2)), scales=((0, 1024), (2, 512)))
SOAK = RUN.replace(ranges={"attn.q": (1, 1e5), "attn2": (1e-9, 10)})
TRIAL = TrialSummary(number=0, recipe=RECIPE, status="passed", reason="fine", gap=0.002, speedup=2)
RESULT = TuneResult(
    status="recommended",
    summary="Use fp16-mixed.",
    model="net.py",
    recipe=RECIPE,
    baseline="reports/net-t4/baseline.yaml",
    speedup=2,
    speed_source="estimated",
    numerics="emulated",
    training_steps=300,
    hardware=Hardware(name="Tesla T4", kind="cuda", label="t4", precisions={}),
    options=Method(),
    candidates=(
        CandidateRow(
            precision="fp16", status="recommended", reason="", performance=COST, gap=0, headroom=20
        ),
    ),
    evidence=Evidence(
        seeds=3,
        paired_seed=2,
        paired_steps=60,
        soak_steps=60,
        gap=0.001,
        final_loss=1,
        fp32_learns=True,
        fp32_initial_loss=3,
        fp32_best_loss=1,
        fp32_final_loss=1,
        headroom=20,
        performance=COST,
    ),
    trials=(TRIAL,),
    curves=Curves(reference=REFERENCE, candidate=RUN, soak=SOAK),
)


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, {name: value or "" for name, value in attributes})
        if tag in ("meta", "br"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def page_of(**changes):
    parser = Parser()
    parser.feed(report_html(RESULT.replace(**changes)).encode("utf-8").decode("utf-8").strip())
    return parser.tree.close()


def texts(element, path):
    return ["".join(part.itertext()) for part in element.findall(path)]


def chart(page, title):
    [figure] = [one for one in page.iter("figure") if one.find("h3").text.startswith(title)]
    return figure


def drawn(figure, style):
    """The numbers in each outline of this class."""
    outlines = [path.get("d") for path in figure.findall(f".//path[@class='{style}']")]
    return [[float(number) for number in re.findall(r"-?[\d.]+", d)] for d in outlines]


def test_the_page_is_small_repeatable_and_needs_nothing_else():
    html, page = report_html(RESULT), page_of()
    assert html == report_html(RESULT)
    assert len(html.encode()) < 50_000
    assert len(page.findall(".//figure")) == 5
    assert not {"script", "link", "img", "iframe"} & {part.tag for part in page.iter()}
    assert not re.search(r"https?:|url\(|@import|\b(src|href)=", html)


def test_estimated_and_emulated_figures_say_so_and_measured_ones_do_not():
    page = page_of(findings=(Finding(cause="overflow", message="mm reaches 70,000"),))
    assert texts(page, ".//section[@class='figures']/div/p") == [
        "Speed estimated",
        "Memory estimated",
        "Gap to fp32 emulated",
        "Headroom emulated",
    ]
    assert texts(page, ".//th/span") == [
        *["estimated"] * 3,
        *["emulated"] * 2,
        "estimated",
        "emulated",
    ]
    assert texts(page, ".//figure/h3/span") == ["emulated"] * 5
    assert texts(page, ".//h2/span") == ["emulated"]
    assert "speed-up over fp32, estimated" in texts(chart(page, "Speed"), ".//text")

    cost = COST.replace(
        speed_source="measured", memory_source="counted", speedup_interval=(1.9, 2.1)
    )
    [body] = texts(
        page_of(
            numerics="native",
            speed_source="measured",
            candidates=(RESULT.candidates[0].replace(performance=cost),),
            evidence=RESULT.evidence.replace(performance=cost),
        ),
        "body",
    )
    assert "95% interval 1.90 to 2.10" in body
    assert not re.search("estimated|emulated", body)


def test_trials_lie_on_their_side_of_the_tolerance_and_none_is_dropped():
    failed = TRIAL.replace(status="failed")
    trials = (
        TRIAL,
        failed.replace(gap=0.02, speedup=3),
        failed.replace(gap=None, reason="NaN loss"),
        failed.replace(gap=math.inf, speedup=None),
        TRIAL.replace(status="inconclusive", gap=None, speedup=1.5),
    )
    figure = chart(page_of(trials=trials), "Speed")
    [[left, tolerance, _]] = drawn(figure, "limit")
    [passed] = figure.findall(".//circle[@class='disc fp16-mixed']")
    behind, broken, untimed = drawn(figure, "cross fp16-mixed")
    assert broken[1] == untimed[1] < behind[1] < tolerance < float(passed.get("cy"))
    assert untimed[0] < left < float(passed.get("cx")) < behind[0]
    assert len(figure.findall(".//circle[@class='hollow fp16-mixed']")) == 1
    assert {"1 passed", "3 failed", "1 inconclusive"} <= set(texts(figure, "p/span"))


def test_curves_follow_the_runs():
    page = page_of()
    [fp32], [own] = (
        drawn(chart(page, "Validation"), f"line {s}") for s in ("reference", "candidate")
    )
    assert own[:3] == fp32[:3]
    assert own[3] - own[1] == pytest.approx((fp32[3] - fp32[1]) / 2, abs=0.2)
    [scale] = drawn(chart(page, "Loss scale"), "line soak")
    assert scale[1] == scale[3] < scale[5] == scale[7]
    assert scale[2] == scale[4]


def test_a_long_curve_keeps_its_spike_and_breaks_at_a_nan():
    losses = [1.0] * 5000
    losses[1234], losses[4000] = 9.0, math.nan
    fault = Fault(kind="non-finite", summary="NaN loss", step=5001)
    curves = Curves(candidate=RUN.replace(train_losses=tuple(losses), fault=fault))
    figure = chart(page_of(curves=curves), "Training")
    before, after = drawn(figure, "line candidate")
    assert len(before) < 600
    assert min(before[1::2]) < min(after[1::2]) - 100
    assert len(drawn(figure, "cross bad")) == 1
    assert "fp16-mixed stopped at step 5001" in texts(figure, ".//text")


def test_ranges_cross_the_limits_that_their_values_do():
    figure = chart(page_of(), "Module")
    [kept], [other] = drawn(figure, "bar kept"), drawn(figure, "bar candidate")
    [[largest, *_]], [[smallest, *_], _] = drawn(figure, "limit"), drawn(figure, "limit faint")
    assert other[0] < smallest < kept[0] < other[2] < largest < kept[2]


def test_thousands_of_modules_and_trials_stay_small_and_name_the_extremes():
    ranges = {f"block.{n}": (0.01, 10.0 + n % 7) for n in range(3000)}
    ranges |= {"block.1500": (1, 60_000), "block.7": (1e-8, 1), "attn": (1, 2)}
    changes = {
        "curves": RESULT.curves.replace(soak=SOAK.replace(ranges=ranges)),
        "trials": tuple(TRIAL.replace(number=n, gap=n / 1000) for n in range(1000)),
    }
    assert len(report_html(RESULT.replace(**changes)).encode()) < 70_000
    page = page_of(**changes)
    names = texts(page, ".//text[@class='end name']")
    assert (len(names), names[0]) == (16, "block.1500")
    assert {"block.7", "attn"} <= set(names)
    [columns] = drawn(page, "columns candidate")
    tops = columns[1::3]
    assert tops.index(min(tops)) == pytest.approx(len(tops) / 2, abs=2)
    assert "Trials (the first 60 of 1000)" in texts(page, ".//summary")


@pytest.mark.parametrize(
    ("status", "headline"), [("none", "No recipe passes"), ("inconclusive", "Inconclusive")]
)
def test_without_a_recipe_nothing_is_recommended(status, headline):
    page = page_of(
        status=status, recipe=None, evidence=None, candidates=(), trials=(), curves=Curves()
    )
    assert texts(page, ".//h1") == [headline]
    assert not {"svg", "pre", "table"} & {part.tag for part in page.iter()}
    assert "recommended" not in texts(page, "body")[0]


odd = st.sampled_from([math.nan, math.inf, -math.inf, 0.0, -1.0, 5e-324, 1.7e308]) | st.floats()


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(odd, max_size=4))
def test_any_numbers_are_drawn_inside_the_charts(values):
    points = tuple(enumerate(values))
    ranges = {str(n): (value, values[n - 1]) for n, value in points}
    run = RUN.replace(train_losses=tuple(values), validation=points, scales=points, ranges=ranges)
    trials = tuple(TRIAL.replace(gap=value, speedup=values[n - 1]) for n, value in points)
    page = page_of(curves=Curves(candidate=run, soak=run), trials=trials)
    parts = page.findall(".//svg/*")
    assert parts or not any(map(math.isfinite, values))
    for part in parts:
        place = " ".join(value for name, value in part.items() if name != "class")
        assert not re.search("nan|inf", place)
        assert all(abs(float(number)) <= 1000 for number in re.findall(r"-?[\d.]+", place))


def test_names_and_messages_stay_text():
    def page_with(text):
        recipe = RECIPE.replace(keep_fp32=(text,))
        fault = Fault(kind="error", summary=text)
        run = SOAK.replace(recipe=recipe, ranges={text: (1, 2)}, fault=fault)
        return page_of(
            model=text,
            summary=text,
            baseline=text,
            recipe=recipe,
            hardware=RESULT.hardware.replace(name=text),
            candidates=(RESULT.candidates[0].replace(reason=text, changes=(text,)),),
            findings=(Finding.model_construct(cause=text, message=text, remedy=text, module=text),),
            trials=(TRIAL.replace(reason=text),),
            curves=Curves(candidate=run, soak=run),
            **dict.fromkeys(["changes", "shown", "notes"], (text,)),
        )

    text = '"></svg><script>a&amp;{{b}}\0'
    page, spelt = page_with(text), text.replace("\0", r"\x00")
    assert [part.tag for part in page.iter()] == [part.tag for part in page_with("plain").iter()]
    assert texts(page, ".//li") == [spelt] * 3
    assert texts(page, ".//text[@class='end name']") == [spelt]


def test_the_code_is_what_show_prints_and_the_loop_trains(project):
    path = project / "baseline.yaml"
    path.write_text("precision: bf16-mixed")
    page = page_of(baseline=str(path), model=str(project / "net.py"), options=Method(accumulate=2))
    assert str(project) not in texts(page, ".")[0]
    loop, *others = texts(page, ".//details/pre")
    assert others == [snippet(RECIPE, framework) for framework in FRAMEWORKS]

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    names = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=1),
        "data": [torch.ones(1, 1)] * 4,
        "compute_loss": lambda model, batch: model(batch).sum(),
    }
    exec(loop, names)
    assert model.weight.item() == -2  # four batches, two to a step
