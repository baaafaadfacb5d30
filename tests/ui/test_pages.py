"""The Training tab and the Models page, in Chromium, against the real Airflow UI under a path prefix."""

import re
import time
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

import httpx
import pytest
from playwright.sync_api import expect

from airflow_provider_rayxla.planning.facts import of_dataset
from airflow_provider_rayxla.protocol.codec import to_json
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from tests.support import data, trips
from tests.support.checkpoints import publish
from tests.support.tasks import Task
from tests.support.waiting import wait_for
from tests.user_code.models import MARKUP


def figure(page, name):
    return page.locator(f".figures div:has(dt:text-is('{name}')) dd")


def loss_chart(tab):
    return tab.locator("figure:has(.name:text-is('loss'))")


def step_shown(tab):
    return int(loss_chart(tab).locator("output").inner_text().rpartition(" ")[2].replace(",", ""))


def step_under_the_pointer(visitor, tab):
    """At the left end of the loss curve."""
    box = wait_for(lambda: loss_chart(tab).locator("svg").bounding_box(), "the chart")
    visitor.page.mouse.move(box["x"] + 10, box["y"] + 50)
    expect(loss_chart(tab).locator(".cursor circle")).to_be_visible()
    step = step_shown(tab)
    visitor.page.mouse.move(box["x"] + 10, box["y"] - 15)
    return step


def test_a_model_is_followed_from_its_data_through_a_failure_and_a_resume_to_its_end(
    visit, airflow, raw, store, tmp_path
):
    raw("0.csv", data.points(500))
    prepare = {"store": store, "source": raw.prefix, "transform": "features:encode"}
    prepare["splits"] = {"train": 0.8, "val": 0.2}
    miss = Task(airflow, "RayPreprocessOperator", **prepare)
    visitor, dataset, orders = visit(), miss.result(), tmp_path / "orders"
    orders.write_text("train")
    training = Task(
        airflow,
        "RayXLATrainOperator",
        store=store,
        dataset=dataset,
        model="models:Watched",
        model_kwargs={"orders": str(orders)},
        global_batch_size=16,
        strategy="fsdp",
        devices_per_worker=2,
        monitor="val_loss",
        trainer_kwargs={"max_epochs": 400, "log_every_n_steps": 5},
        deferrable=True,
    )

    tab = visitor.training_tab(*miss.key)
    expect(tab).to_contain_text(re.compile(r"Data ready.*Cachemiss\w+"))
    expect(figure(tab, "Rows in val")).to_have_text(str(dataset["rows_by_split"]["val"]))
    visitor.screenshot("preprocess")

    tab = visitor.training_tab(*training.key)
    expect(tab.get_by_role("heading", level=1)).to_have_text("Training")
    early = step_shown(tab)
    wait_for(lambda: step_shown(tab) > early + 50, "the curve to grow without a reload")
    assert step_under_the_pointer(visitor, tab) == 1
    for name in ("Epoch", "Step", "Rows per second", "Time left"):
        expect(figure(tab, name)).to_have_text(re.compile(r"^\d"))
    workers = "1 worker of 2 devices on xla-cpu, FSDP"
    for text in (re.compile(r"Updated \d+ s ago"), workers, "Where the time went", MARKUP):
        expect(tab).to_contain_text(text)
    visitor.screenshot("running")

    before = training.xcom("rayxla_progress")["seconds"]
    orders.write_text("die")
    expect(tab.locator("section.notice")).to_contain_text(re.compile(r"lost and restarted once.*after step \d"))
    expect(loss_chart(tab).locator(".resume")).to_have_count(1)
    expect(tab.locator("section:has(h2:text('Where the time went'))")).to_contain_text(re.compile(r"restarting \d"))
    report = training.xcom("rayxla_progress")
    # No stretch of the job is counted twice, and none of its two starts is left out.
    assert sum(report["seconds"].values()) <= report["updated_at"] - report["started_at"] + 1
    assert report["seconds"]["start-up"] == before["start-up"] and report["seconds"]["steps"] > 0
    visitor.screenshot("restarted")

    orders.write_text("raise")
    cause = tab.locator("section").first
    expect(cause).to_contain_text(f"UserCodeError on rank 0ValueError: the labels are gone {MARKUP}")
    expect(tab.get_by_role("heading", level=1)).to_have_text("Failed while training")
    expect(tab.locator("img")).to_have_count(0)
    links = airflow.api.get("/dags/{}/dagRuns/{}/taskInstances/{}/links".format(*training.key)).json()
    assert links["extra_links"]["Ray job"].endswith(training.xcom("job_id"))
    expect(cause.locator("pre")).to_contain_text('File "models.py", line')
    step, epoch = map(int, re.search(r"Step (\d+) of epoch (\d+) fails", training.log()).groups())
    expect(figure(tab, "Failed in step")).to_have_text(re.compile(f"^{step:,} of"))
    expect(figure(tab, "Epoch")).to_have_text(f"{epoch} of 400")
    assert step_shown(tab) == step - 1
    visitor.screenshot("failed")

    orders.write_text("train")
    training.clear()
    expect(loss_chart(tab).locator(".resume")).to_have_count(2)
    orders.write_text("stop")
    trained = training.result(try_number=2)
    expect(tab.get_by_role("heading", level=1)).to_have_text("Trained")
    assert training.xcom("rayxla_progress")["seconds"]["restarting"] == report["seconds"]["restarting"]
    assert step_under_the_pointer(visitor, tab) == 1 < trained["resumed_from_step"] < step_shown(tab)
    tab.locator("tr:has(.badge:text-is('best'))").get_by_role("button", name="Copy").click()
    assert visitor.page.evaluate("navigator.clipboard.readText()") == trained["checkpoint_uri"]

    hit = Task(airflow, "RayPreprocessOperator", **prepare)

    visitor.page.emulate_media(color_scheme="dark")
    expect(visitor.page.frame_locator("iframe").locator("html")).to_have_class("dark")
    visitor.screenshot("trained")

    tab = visitor.training_tab(*hit.key)
    expect(tab).to_contain_text("CachehitSources, code and arguments are unchanged.")
    expect(figure(tab, "Files reused")).to_have_text("1")


def test_mapped_tasks_show_their_own_instance_and_others_one_line(visit, airflow, store):
    visitor, run_id = visit(), airflow.trigger("waiting", {"store": store}, "a run & its 1+1")

    for index, missing in enumerate(("Missing: 1 GPU", "Missing: 3 GPU")):
        tab = visitor.training_tab("waiting", run_id, "train", index)
        expect(tab.get_by_role("heading", level=1)).to_have_text("Waiting for resources")
        expect(tab).to_contain_text(missing)
    visitor.screenshot("waiting")
    airflow.mark("waiting", run_id, "train", "failed")

    expect(tab).to_contain_text(re.compile("^The task ended without an error of its own.*Failed while waiting"))
    expect(tab).to_contain_text(missing)
    expect(visitor.training_tab("waiting", run_id, "other")).to_have_text(re.compile(r"^Nothing to show[^.]*\.$"))


@pytest.mark.long
def test_what_a_job_waited_for_stays_after_its_startup_timeout(visit, airflow, store):
    given = {"store": store, "model": "models:Regression", "device": "gpu", "startup_timeout": 45}
    task = Task(airflow, "RayXLATrainOperator", **given).wait("failed")

    tab = visit().training_tab(*task.key)

    expect(tab.get_by_role("heading", level=1)).to_have_text("Failed while waiting for resources")
    expect(tab.locator(".muted", has_text="Missing: 1 GPU")).to_have_count(1)


def test_a_job_that_is_silent_stands_still_or_keeps_compiling_gets_a_warning(visit, airflow):
    """The reports are put into XCom from here, since a real job would take minutes to give them."""
    task, now = Task(airflow, "RayJobOperator", entrypoint="sleep 600", deferrable=True).wait("deferred"), time.time()
    entries = "/dags/{}/dagRuns/{}/taskInstances/{}/xcomEntries".format(*task.key)
    report = {"kind": "train", "phase": "starting", "updated_at": now + 600}
    airflow.api.post(entries, json={"key": "rayxla_progress", "value": report}).raise_for_status()
    tab = visit().training_tab(*task.key)
    expect(tab.get_by_role("heading", level=1)).to_have_text("Starting")
    expect(tab.locator(".warn")).to_have_count(0)
    expect(tab.get_by_role("status")).to_have_count(0)

    for fields, warning in (
        ({"updated_at": now - 100}, "No word from the job for"),
        ({"advanced_at": now}, "No progress for 10 min"),
        ({"xla": {"warning": "The shapes change."}}, "XLA keeps compilingThe shapes change."),
    ):
        value = {**report, "phase": "training", **fields}
        airflow.api.patch(f"{entries}/rayxla_progress", json={"value": value}).raise_for_status()
        expect(tab.get_by_role("status")).to_contain_text(warning)
    airflow.mark(*task.key, "failed")


def test_models_show_their_history_to_those_who_may_see_it_and_to_nobody_else(visit, airflow, s3, store):
    name = store.rpartition("/")[2]

    def promote(score, metric="score", **more):
        uri = f"{store}/runs/r/checkpoints/0001-000001-step-{score}.ckpt"
        publish(Store(Storage(s3.client), store), uri)
        candidate = {"checkpoint_uri": uri, "metrics": {metric: score, MARKUP: 1}, "split": "test"}
        candidate["dataset_uri"] = f"{store}/datasets/{'0a' * 16}.json"
        given = {"model_name": name, "candidate": candidate, "metric": metric, **more}
        return Task(airflow, "PromoteCheckpointOperator", store=store, **given)

    first = promote(0.5).result()
    second = promote(0.25, run_id=f"manual__{datetime.now(UTC).isoformat()}")
    staged = promote(0.75, alias="staging")
    second.result(), staged.result()
    rejected = promote(0.4).wait("skipped")
    rollback = Task(airflow, "RollbackModelOperator", store=store, model_name=name, hold=True, do_xcom_push=False)
    visitor = visit()

    expect(visitor.training_tab(*second.key)).to_contain_text("Version 2The candidate won with score 0.25 against")
    expect(visitor.training_tab(*rejected.key)).to_contain_text(re.compile("^Not promoted.*0.4 against"))
    tab = visitor.training_tab(*rejected.key)
    expect(tab).to_contain_text(re.compile(f"Alias{name}@production.*Champion, version 2.*Decided by min_improvement"))
    expect(tab).to_contain_text("failedThere is no interval: a training task")
    expect(tab.get_by_role("link", name="Training").nth(1)).to_be_visible()
    visitor.screenshot("rejected")
    assert rollback.result() is None
    tab = visitor.training_tab(*rollback.key)
    expect(tab).to_contain_text(re.compile("^Rolled back.*on hold.*Version 3It returned to version 1.*still in use"))
    expect(tab.get_by_role("link", name="Training")).to_have_attribute("href", re.compile("/tasks/.*rayxla-training"))
    visitor.screenshot("rollback")
    then_and_now = f"Moved to{second.result()['checkpoint_uri']}.*Version 3 is in use, a return to version 1"
    expect(visitor.training_tab(*second.key)).to_contain_text(re.compile(then_and_now))
    model = visitor.models_page().locator(f"> div:has(h1:text-is('{name}'))")
    expect(model.get_by_role("heading", level=2)).to_have_text(["@production", "@staging"])
    production = model.locator("section").first
    expect(production).to_contain_text(re.compile(f"version 3on hold.*{re.escape(first['checkpoint_uri'])}"))
    expect(production.locator("td:nth-child(4)")).to_have_text(["score 0.5", "score 0.25", "score 0.5"])
    expect(production.locator("td:nth-child(2)").first).to_have_text("rollback to version 1")
    expect(production.locator("circle.dot")).to_have_count(3)
    expect(figure(production, MARKUP)).to_have_text("1")
    visitor.screenshot("models")
    production.get_by_role("link", name=second.key[1]).click()
    expect(visitor.page).to_have_url(f"{airflow.url}/dags/{second.key[0]}/runs/{quote(second.key[1], safe='')}")
    expect(visitor.page.locator("iframe[title=Models]")).to_have_count(0)

    still_held = Task(airflow, "RollbackModelOperator", store=store, model_name=name, to_version=2).wait("success")
    expect(visitor.training_tab(*still_held.key).get_by_role("status")).to_contain_text("release_hold=True")
    assert "is on hold" in still_held.log()

    expect(models := visitor.models_page()).to_contain_text(second.key[1])
    expect(models).not_to_contain_text("not checked yet")
    assert visitor.layout_faults(models) == {}
    held = promote(0.1).wait("skipped")
    said = visitor.training_tab(*held.key).get_by_role("status").first
    expect(said).to_contain_text(re.compile(r"score 0.1 against the champion's 0.25: the alias is on hold.*again\.$"))
    # The champion has no such metric, only one of nearly that name. That is not why the candidate is rejected.
    said = visitor.training_tab(*promote(0.1, "scores", metric_mode={"scores": "min"}).wait("skipped").key)
    expect(said.get_by_role("status").first).to_contain_text(re.compile(r"scores 0.1: the alias is on hold.*again\.$"))

    tab = "training.html?" + urlencode(dict(zip(("dag", "run", "task"), second.key, strict=True)))
    outsider, anonymous = visit("outsider"), visit(None)
    expect(outsider.alone(tab)).to_have_text("You do not have permission to see this.")
    # The outsider may see the DAG of rollbacks, and no other.
    model = outsider.alone("models.html").locator(f"> div:has(h1:text-is('{name}'))")
    expect(model.locator("td:first-child")).to_have_text(["4", "3"])
    expect(model.locator("table .links a")).to_have_text(["Training (deleted, or hidden from you)"] * 2)
    expect(model.get_by_role("heading", level=2)).to_have_text(["@production"])
    expect(visitor.alone(tab)).to_contain_text("Version 2")
    visitor.context.clear_cookies()
    expect(visitor.page.locator("main")).to_have_text("You are signed out. Sign in to Airflow to see this.")
    for address in (tab, "models.html"):
        expect(anonymous.alone(address)).to_have_text("You are signed out. Sign in to Airflow to see this.")
    with httpx.Client(base_url=airflow.url, trust_env=False) as client:
        progress = "/api/v2/dags/{}/dagRuns/{}/taskInstances/{}/xcomEntries/return_value".format(*second.key)
        codes = [client.get(path).status_code for path in (progress, "/rayxla/docs", "/rayxla/%2e%2e/plugin.py")]
    assert codes == [401, 404, 404]


def test_an_event_that_airflow_cannot_give_leaves_the_others_and_no_old_version_passes_for_the_one_in_use(
    visit, airflow
):
    def assets():
        return airflow.api.get("/assets", params={"name_pattern": "followed@production"}).json()["assets"]

    def announce(version):
        extra = {"model_name": "followed", "alias": "production", "version": version, "created_at": version}
        airflow.api.post("/assets/events", json={"asset_id": assets()[0]["id"], "extra": extra}).raise_for_status()

    def pause(paused):
        airflow.api.patch("/dags/follower", json={"is_paused": paused}).raise_for_status()

    def finished_runs():
        runs = airflow.api.get("/dags/follower/dagRuns", params={"state": "success"}).json()["dag_runs"]
        return {run["dag_run_id"] for run in runs}

    wait_for(assets, "the DAG that follows the model")
    for version in range(1, 6):
        announce(version)
    pause(False)
    announce(6)
    earlier = wait_for(finished_runs, "the run that takes all events so far")
    announce(7)
    (run_id,) = wait_for(lambda: finished_runs() - earlier, "the run of the last event")
    # A cleared run of a paused DAG stays queued.
    pause(True)
    airflow.clear("follower", run_id, "task")

    model = visit().alone("models.html").locator("> div:has(h1:text-is('followed'))")
    expect(model.get_by_role("status")).to_contain_text("The version in use cannot be shown")
    expect(model.locator(".badge")).to_have_count(0)
    expect(model.locator("td:first-child")).to_have_text(list("65432"))

    pause(False)
    expect(model.locator(".badge")).to_have_text("version 7")
    expect(model.get_by_role("status")).to_have_count(0)
    model.get_by_role("button", name="Show older versions").click()
    expect(model.locator("td:first-child")).to_have_text(list("7654321"))


def test_a_flagged_columns_two_distributions_are_drawn_and_what_changed_is_raw(airflow, visit, preprocess, raw, store):
    (preprocess.folder / "code").mkdir()
    code = "def fit(rows): return float(rows.to_pandas().distance.mean())\ndef f(b, state): return {'x': b.id / state}"
    (preprocess.folder / "code" / "t.py").write_text(code)
    arguments = {"source": raw.prefix, "fit": "t:fit", "transform": "t:f"}
    trips.upload_days(raw, range(5), make=lambda number: trips.day(number, 400))
    reference = preprocess(**arguments)
    late = trips.day(5, 400).assign(distance=lambda f: f.distance * 100, origin=MARKUP[:30], delay="late")
    trips.upload(raw, "flights/005.parquet", late)
    dataset, visitor = preprocess(**arguments), visit()
    task = Task(airflow, "CheckDataOperator", store=store, data=dataset, reference=reference)
    assert task.error()["type"] == "AnomalyError"

    tab = visitor.training_tab(*task.key)

    expect(tab.locator("h1")).to_have_text("The data looks wrong")
    expect(tab.locator("figure")).to_have_count(3)
    distance = tab.get_by_label("Distribution of distance")
    expect(distance.locator("dd").first.get_by_role("img")).to_have_count(2)
    expect(distance.locator("dd").first.get_by_role("img").last).to_have_attribute("aria-label", "This file: 0%")
    expect(tab.get_by_label("Distribution of delay").locator("dt")).to_have_text(["number", "text"])
    expect(tab).to_contain_text(f"rayxla accept {task.xcom('anomalies')[0]['id']}")
    visitor.screenshot("anomalies")
    facts = [to_json(of_dataset(preprocess.open(one))) for one in (reference, dataset)]
    changes = tab.evaluate(
        """async (main, [before, now]) => {
            const { differences } = await import(new URL("differences.js", document.querySelector("script").src));
            return differences({ data: before }, { data: now }).flat().filter(Boolean).map((part) => part.textContent);
        }""",
        facts,
    )
    assert "delayint64string" in changes[1] and changes[3].startswith("Fitted state")
    assert re.search(r"Raw columns, largest shift first.*Meandistance.*2026-03-01 \d\d:00 to 2026-03-05", changes[2])


def test_large_numbers_keep_their_digits_and_times_are_shown_as_times(visit):
    statistics = {"values": 9, "nulls": 0, "low": 1_798_000_000, "high": 1_798_086_400, "mean": 1_798_043_200}
    data = {"raw_statistics": {"at": statistics}, "raw_types": {"at": "timestamp[us]"}}
    data["statistics"] = {"seconds": statistics, "count": {**statistics, "low": 0, "high": 362943, "mean": 0.123456}}

    cells = (
        visit(None)
        .alone("models.html")
        .evaluate(
            """async (main, data) => {
            const { columns } = await import(new URL("differences.js", document.querySelector("script").src));
            return [...columns(data).querySelectorAll("td:nth-child(3)")].map((cell) => cell.textContent);
        }""",
            data,
        )
    )

    assert cells == ["2026-12-23 04:26 to 2026-12-24 04:26", "1798000000 to 1798086400", "0 to 362943"]
