"""ResNets and Hugging Face's real models, on data as users keep it."""

import csv
import json
import random

import numpy as np
import pytest
from PIL import Image

from tests.bench import fault_at_step

pytestmark = pytest.mark.slow

TWO = ["node1", "node3"]
FAST_LINKS = {"hardware": {"slowdown": 40}}
SENTIMENT, LANGUAGE, IMAGES = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilgpt2",
    "microsoft/resnet-50",
)


def write_images(folder, each_class=20):
    draws = np.random.default_rng(0)
    for channel, name in enumerate(["red things", "green", "blue"]):
        (folder / name).mkdir(parents=True)
        (folder / name / "Thumbs.db").touch()
        (folder / name / "._0.png").touch()
        for number in range(each_class):
            pixels = draws.integers(0, 100, (40, 50 + number, 3), dtype=np.uint8)
            pixels[..., channel] += 120
            Image.fromarray(pixels).save(folder / name / f"{number}.{'JPG' if number % 2 else 'png'}")
    return folder.name


def write_reviews(file, labels=("Positive", "negative")):
    draws = random.Random(0)
    words = [["wonderful", "superb", "a joy"], ["awful", "dull", "a waste"]]
    rows = [
        (
            number,
            f"Well, the {draws.choice(['film', 'book'])} was {draws.choice(words[number % 2])}.",
            labels[number % 2],
        )
        for number in range(60)
    ]
    with file.open("w", encoding="utf-8-sig", newline="") as opened:
        csv.writer(opened).writerows([("id", "Text", "Label"), *rows])
    return file.name


def trials_of(bench, scenarios=(), **workload):
    run = bench.start_run(dict(scenarios), steps=None, workload={"nodes": TWO} | workload, **FAST_LINKS)
    bench.finish(run)
    return json.loads((bench.out / "summary.json").read_text())["trials"]


def test_a_resnet_learns_a_folder_of_images_in_each_parallelism_and_comes_through_a_cut(bench):
    workload = {"model": "resnet-18", "width": 8, "data": write_images(bench.folder / "pictures"), "image_size": 16}
    workload |= {"steps": 60, "batch_size": 8, "parallelism": {"sweep": ["ddp", "fsdp", "pipeline"]}}
    trials = trials_of(bench, {"cut": [fault_at_step(2, duration="500ms")]}, **workload)
    assert [(trial["valid"], trial["integrity"]) for trial in trials] == [(True, "identical")] * 6
    assert min(trial["accuracy"] for trial in trials) > 0.9


@pytest.mark.parametrize(("model", "parallelism"), [(SENTIMENT, "ddp"), (LANGUAGE, "fsdp"), (IMAGES, "ddp")])
def test_a_hugging_face_model_trains_through_a_cut_to_its_baselines_weights(bench, model, parallelism):
    settings = {
        SENTIMENT: {"data": write_reviews(bench.folder / "reviews.csv")},
        LANGUAGE: {"sequence_length": 16},
        IMAGES: {"data": write_images(bench.folder / "pictures"), "image_size": 64},
    }[model]
    cut = {"cut": [fault_at_step(1)]}
    baseline, trial = trials_of(bench, cut, model=model, parallelism=parallelism, steps=3, **settings)
    assert (trial["valid"], trial["exposed"], trial["outcome"], trial["integrity"]) == (
        True,
        True,
        "completed",
        "identical",
    )
    assert trial["held_out_loss"] == baseline["held_out_loss"] > 0
    if model == SENTIMENT:
        assert trial["accuracy"] == 1
    if model == LANGUAGE:
        assert trial["tokens_per_s"] == pytest.approx(16 * trial["throughput_per_s"])


@pytest.mark.parametrize("model", [SENTIMENT, IMAGES, "resnet-18"])
def test_a_classifier_answers_alike_split_and_whole(bench, model):
    """The sentiment model knows the data's labels, and the others have to learn theirs."""
    settings = {"data": write_images(bench.folder / "pictures"), "image_size": 32}
    if model == SENTIMENT:
        settings = {"data": write_reviews(bench.folder / "reviews.csv")}
    elif model == "resnet-18":
        settings |= {"width": 8, "image_size": 16}
    load = {"rate": 4, "duration": "3s", "mode": {"sweep": ["pipeline", "replicas"]}}
    split, whole = trials_of(bench, name="infer", model=model, **settings, **load)
    assert split["accuracy"] == whole["accuracy"] > 0.8
    answers = [
        {each["request"]: each["answer"] for each in bench.events_of(trial, "request")} for trial in (split, whole)
    ]
    assert answers[0] == answers[1]


def test_what_cannot_load_is_refused_by_validate(bench):
    def refusal(**workload):
        return " ".join(bench.call("validate", bench.write_campaign({}, workload=workload), code=2).split())

    unlabelled = bench.write("reviews.csv", "id,text\n" + "".join(f"{number},fine {number}\n" for number in range(20)))
    assert "reviews.csv has no label: its first row is 'id', 'text'" in refusal(model=SENTIMENT, data=unlabelled)
    assert "classifies text, so it needs `data`" in refusal(model=SENTIMENT)
    pictures = write_images(bench.folder / "pictures", 5)
    assert "pictures/green/0.png has no label" in refusal(model="resnet-18", data=f"{pictures}/green")
    (bench.folder / "pictures/green/0.png").write_bytes(b"not an image")
    assert "cannot read the image pictures/green/0.png" in refusal(model="resnet-18", data=pictures)
    (bench.folder / "empty").mkdir()
    assert "cannot load ./empty" in refusal(model="./empty")


def test_a_contests_layout_is_taken_as_it_comes(bench):
    write_images(bench.folder / "contest/train", 5)
    (bench.folder / "contest/test").mkdir()
    Image.new("RGB", (9, 9)).save(bench.folder / "contest/test/0.png")
    bench.write("contest/sample_submission.csv", "id,label\n0,green\n")
    assert "is valid" in bench.call("validate", bench.write_campaign({}, workload={"model": "cnn", "data": "contest"}))


def test_validate_warns_that_a_large_model_is_slow_on_slowed_links(bench):
    said = bench.call("validate", bench.write_campaign({}, workload={"model": "resnet-50"}))
    assert "lower `hardware.slowdown`" in " ".join(said.split())
