"""Two runs of a retrain DAG from a Git bundle: compared in Chromium, and traced there and by OpenLineage."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.local import stack
from airflow_provider_rayxla.local.airflow import AirflowInstance
from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support import data
from tests.support.waiting import wait_for

HERE = Path(__file__).parent


def commit(repository):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.run(command, cwd=repository, check=True, capture_output=True, text=True).stdout.strip()

    git("init", "--initial-branch=main")
    git("add", ".")
    git("commit", "--no-gpg-sign", "--message=Change the model")
    return git("rev-parse", "HEAD")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two-runs")


@pytest.fixture(scope="module")
def airflow(s3, ray_cluster, quick_python, folder):
    (repository := folder / "repository").mkdir()
    for file in (HERE / "project/retrain.py", *(HERE.parent / "user_code" / f for f in ("models.py", "features.py"))):
        shutil.copy(file, repository)
    (repository / ".airflowignore").write_text("models.py\nfeatures.py\n")
    commit(repository)
    options = {"repo_url": str(repository), "tracking_ref": "main", "refresh_interval": 2}
    bundle = {"name": "project", "classpath": "airflow.providers.git.bundles.git.GitDagBundle", "kwargs": options}
    (folder / "events").mkdir()
    env = {
        "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps([bundle]),
        "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps({"type": "file", "log_file_path": f"{folder}/events/event"}),
        "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120",
        "AIRFLOW__API__AUTO_REFRESH_INTERVAL": "600",
        "AIRFLOW__CORE__TASK_SUCCESS_OVERTIME": "120",
    }
    with AirflowInstance(folder / "airflow", repository, env=env, python=quick_python) as instance:
        stack.add_connections(instance, s3, ray_cluster)
        yield instance


@pytest.fixture(scope="module")
def runs(airflow, s3, folder):
    """The first makes the champion. The second has edited code, more epochs, and a column in other units."""
    source, repository = data.raw_prefix(), folder / "repository"
    conf = {"store": f"s3://{stack.STORE_BUCKET}/two-runs", "source": source}

    def run(run_id, **more):
        airflow.trigger("retrain", conf | more, run_id)
        wait_for(lambda: airflow.run_state("retrain", run_id) in ("success", "failed"), run_id, timeout=1500)
        failed = [one for one in airflow.task_instances("retrain", run_id) if one["state"] == "failed"]
        assert not failed, airflow.task_log("retrain", run_id, failed[0]["task_id"], map_index=failed[0]["map_index"])
        return airflow.api.get(f"/dags/retrain/dagRuns/{run_id}").json()["bundle_version"]

    data.put(s3, f"{source}/0.csv", data.points(300).assign(side=["<b>left", "right"] * 150))
    first = run("monday")
    late = data.points(300, seed=1, first_id=300)
    data.put(s3, f"{source}/1.csv", late.assign(d=late["d"] * 10 + 30, side="right"))
    # The DAG's file too, or this Airflow would not parse it again.
    for file in (repository / "models.py", repository / "retrain.py"):
        file.write_text(f"{file.read_text()}# edited\n")
    second = commit(repository)
    wait_for(lambda: airflow.api.get("/dags/retrain").json()["bundle_version"] == second, "the new commit", 400)
    assert run("tuesday", epochs=4, ships=False) == second != first
    return SimpleNamespace(commits=[first, second], **conf)


def cells(page, title, column):
    return page.get_by_role("group", name=title).locator(f"td:nth-child({column})")


def test_sources_dataset_checkpoint_alias_and_predictions_form_one_graph(runs, airflow, folder):
    def edges():
        events = (json.loads(path.read_text() or "{}") for path in (folder / "events").iterdir())
        done = (event for event in events if event.get("eventType") == "COMPLETE" and "." in event["job"]["name"])
        found = {}
        for event in done:
            facts = event["run"]["facets"]["airflow"]
            if facts["dagRun"]["run_id"] == "monday":
                ends = [{f"{one['namespace']}/{one['name']}" for one in event[key]} for key in ("inputs", "outputs")]
                found[event["job"]["name"].partition(".")[2], facts["taskInstance"].get("map_index", -1)] = ends
        return ("predict", -1) in found and found

    def result(task_id, key, index=-1):
        return airflow.xcom("retrain", "monday", task_id, map_index=index)[key]

    graph, alias = wait_for(edges, "the last event", 400), "rayxla://models/line/production"
    dataset, checkpoint = result("prepare", "dataset_uri"), result("train", "checkpoint_uri", 1)

    assert graph["prepare", -1] == [{runs.source, "s3://raw/declared"}, {dataset}]
    assert graph["train", 1] == [{dataset}, {checkpoint}]
    assert graph["score", -1] == [{dataset, checkpoint, result("train", "checkpoint_uri", 0)}, set()]
    assert graph["promote", -1] == [{checkpoint}, {alias}]
    assert graph["predict", -1] == [{alias, checkpoint, f"{runs.source}/0.csv"}, {result("predict", "predictions_uri")}]


def test_a_checkpoint_records_its_commit_and_the_log_what_it_started_from(runs, airflow, s3):
    first, second = (airflow.xcom("retrain", day, "train", "checkpoint_uri", 1) for day in ("monday", "tuesday"))

    recorded = [Checkpoint.open(Storage(s3.client), uri).metadata["airflow"] for uri in (first, second)]
    assert [task["bundle_version"] for task in recorded] == runs.commits
    assert "a new run from the model's initial weights" in airflow.task_log("retrain", "monday", "train", map_index=1)
    assert f"a new run from the weights of {first}" in airflow.task_log("retrain", "tuesday", "train", map_index=1)
    facts = airflow.xcom("retrain", "tuesday", "train", "rayxla_facts", 1)
    assert facts["arguments"]["runtime_env.env_vars.HUB_TOKEN"] == "***"


def test_a_run_is_compared_with_the_one_before_the_champion_and_its_other_indexes(runs, visit):
    visitor = visit()
    tab = visitor.training_tab("retrain", "tuesday", "train", 0)
    sweep, loss = tab.locator("section:has(h2:text-is('All indexes'))"), tab.locator("figure").first

    expect(sweep.locator("th")).to_have_text(["Index ▲", "State", "model_kwargs.lr", "val_loss"])
    expect(sweep.locator("td:nth-child(3)")).to_have_text(["0.0001", "0.02"])
    sweep.get_by_role("button", name="model_kwargs.lr").click()
    expect(sweep.locator("th").nth(2)).to_have_text("model_kwargs.lr ▲")
    sweep.get_by_role("button", name="model_kwargs.lr").click()
    expect(sweep.locator("td:nth-child(1)")).to_have_text(["1", "0 (this one)"])

    champion = "Champion of line@production"
    for label in ("monday", champion):
        tab.get_by_role("checkbox", name=label).check()
        expect(loss.get_by_label(label)).to_have_count(1)
    expect(loss.locator(".other")).to_have_count(3)
    tab.get_by_role("checkbox", name="The other indexes").uncheck()
    expect(loss.locator(".other")).to_have_count(2)

    expect(cells(tab, "Raw columns", 1).first).to_have_text("d")
    expect(cells(tab, "Data", 1)).to_have_text(["Rows in train", "Rows in val", "Source files"])
    expect(cells(tab, "Arguments", 1)).to_contain_text(["dataset", "trainer_kwargs.max_epochs", "warm_start"])
    expect(tab.get_by_role("group", name="Code")).to_contain_text("{} → {}models.pyedited".format(*runs.commits))
    expect(tab).to_contain_text("The same: types, fitted state, libraries.")
    expect(tab.get_by_role("group", name="Arguments")).not_to_contain_text("model_kwargs.lr")
    tab.get_by_label("Compare with").select_option(label=champion)
    expect(tab.get_by_role("group", name="Arguments")).to_contain_text("model_kwargs.lr0.020.0001")
    visitor.screenshot("compare")

    tab = visitor.training_tab("retrain", "tuesday", "prepare")
    expect(cells(tab, "largest shift", 1).first).to_have_text("d")
    expect(tab).to_contain_text("The same: types, fitted state, arguments, libraries.")
    visitor.screenshot("shifts")


def test_evaluation_and_prediction_show_their_results(runs, visit, airflow):
    visitor = visit()
    scored, predicted = (airflow.xcom("retrain", "monday", task_id) for task_id in ("score", "predict"))

    tab = visitor.training_tab("retrain", "monday", "score")
    overall, slices = (tab.locator(f"section:has(h2:has-text('{title}'))") for title in ("Over ", "Slices"))
    row = overall.locator("tr:has(td:text-is('val_loss'))")
    expect(row.locator(".badge")).to_have_text("better")
    values = [scored[key]["val_loss"] for key in ("metrics", "baseline_metrics", "differences")]
    assert list(map(float, row.locator("b").all_inner_texts())) == pytest.approx(values, 1e-3)
    bounds = row.locator(".muted").last.inner_text().split(" to ")
    assert list(map(float, bounds)) == pytest.approx(scored["difference_intervals"]["val_loss"], 1e-2)
    expect(slices.locator(".short")).to_have_text([f"side={one['value']}" for one in scored["slices"]])
    assert {one["value"] for one in scored["slices"]} == {"<b>left", "right"}
    visitor.screenshot("evaluate")
    tab = visitor.training_tab("retrain", "monday", "predict")
    expect(tab).to_contain_text(f"300 predictions{predicted['predictions_uri']}")
    visitor.screenshot("predict")


def test_one_click_leads_from_a_version_to_each_task_that_it_comes_from(runs, visit, airflow):
    visitor = visit()
    for name, task, headline in (
        ("Training", "train/mapped/1", "Trained"),
        ("Evaluation", "score", "Evaluated"),
        ("Dataset", "prepare", "Data ready"),
    ):
        models = visitor.models_page()
        expect(models).to_contain_text(f"DAG bundle{runs.commits[0]}")
        models.locator("table").get_by_role("link", name=name, exact=True).click()
        expect(visitor.page).to_have_url(f"{airflow.url}/dags/retrain/runs/monday/tasks/{task}/plugin/rayxla-training")
        expect(visitor.tab.get_by_role("heading", level=1)).to_have_text(headline)

    models = visitor.models_page()
    visitor.screenshot("traced")
    for how in ({"modifiers": ["Control"]}, {"button": "middle"}):
        with visitor.context.expect_page() as opened:
            models.locator("table").get_by_role("link", name="Evaluation", exact=True).click(**how)
        expect(opened.value).to_have_url(re.compile("/tasks/score/plugin/rayxla-training$"))
        opened.value.close()
    expect(visitor.page).to_have_url(re.compile("/plugin/rayxla-models"))


def test_back_and_forward_show_the_task_that_is_in_the_header(runs, visit, airflow):
    visitor = visit()
    tab, page = visitor.training_tab("retrain", "tuesday", "train", 0), visitor.page

    def shows_the_task_in_its_address():
        run_id, index = re.search(r"runs/(\w+)/tasks/train/mapped/(\d)/plugin", page.url).groups()
        expect(tab).to_contain_text(f"Ray job{airflow.xcom('retrain', run_id, 'train', 'job_id', int(index))}")
        return run_id, index

    visited = [shows_the_task_in_its_address()]
    for link in ("1", "Open it", "0"):
        tab.get_by_role("link", name=link, exact=True).click()
        visited.append(shows_the_task_in_its_address())
    assert visited == [("tuesday", "0"), ("tuesday", "1"), ("monday", "1"), ("monday", "0")]

    def go(move):
        tab.evaluate("(main, move) => { main.dataset.left = ''; setTimeout(() => parent.history.go(move)) }", move)
        expect(tab).not_to_have_attribute("data-left", "")
        return shows_the_task_in_its_address()

    assert [go(-1), go(-1), go(-1), go(1)] == [visited[2], visited[1], visited[0], visited[1]]


def test_no_box_changes_by_itself_when_the_other_indexes_arrive_last(runs, visit):
    visitor, held = visit(), []
    visitor.page.route("**/listMapped?*", lambda route: held.append(route))
    tab = visitor.alone("training.html?dag=retrain&run=tuesday&task=train&map=0")
    box = tab.get_by_role("checkbox", name="monday")

    before = box.is_checked()
    held[0].continue_()

    expect(tab.get_by_role("checkbox", name="The other indexes")).to_be_checked()
    assert (before, box.is_checked()) == (False, False)


def test_the_keyboards_focus_stays_on_the_control_that_changed_the_comparison(runs, visit):
    tab = visit().training_tab("retrain", "tuesday", "train", 0)
    box, choice = tab.get_by_role("checkbox", name="monday"), tab.get_by_label("Compare with")
    expect(choice.locator("option")).to_have_count(2)

    box.press("Space")
    expect(tab.locator("figure").first.get_by_label("monday")).to_have_count(1)
    expect(box).to_be_focused(timeout=5000)
    choice.press("ArrowDown")
    expect(tab.get_by_role("group", name="Arguments")).to_contain_text("model_kwargs.lr")
    expect(choice).to_be_focused(timeout=5000)
    tab.get_by_role("button", name="val_loss").press("Enter")
    heading = tab.locator("th", has_text="val_loss").first
    expect(heading).to_have_text("val_loss ▲")
    expect(heading.get_by_role("button")).to_be_focused(timeout=5000)


def test_another_runs_value_is_given_with_its_own_step_and_a_longer_run_can_be_read_to_its_end(runs, visit, airflow):
    short, long = (
        airflow.xcom("retrain", day, "train", "rayxla_progress", 1)["curves"] for day in ("monday", "tuesday")
    )
    (short_step, short_loss), (long_step, long_loss) = short["loss"][-1], long["loss"][-1]
    tab = visit().training_tab("retrain", "tuesday", "train", 1)
    tab.get_by_role("checkbox", name="monday").check()
    loss = tab.locator("figure").first

    def shows(readout, value, step):
        expect(readout).to_contain_text(re.compile(f" at step {step}$"))
        assert float(readout.inner_text().split()[0]) == pytest.approx(value, 1e-3)

    shows(loss.locator("output"), long_loss, long_step)
    shows(loss.locator("[title^=monday]"), short_loss, short_step)
    drawn = """async (main, [own, points]) => {
        const { chart } = await import(new URL("chart.js", document.querySelector("script").src));
        const others = [{ label: "longer", tone: "", points }];
        main.after(chart("shorter", own, { unit: "step", span: [1, points.at(-1)[0]], others }));
    }"""
    tab.evaluate(drawn, [short["loss"], long["loss"]])
    shorter = tab.locator("xpath=following-sibling::figure")
    shorter.locator("svg").press("End")
    shows(shorter.locator("output"), short_loss, short_step)
    shows(shorter.locator("[title=longer]"), long_loss, long_step)


@pytest.mark.parametrize("failing", ["**/dagRuns/monday/**", "**/dagRuns/~/**"])
def test_an_outage_for_the_other_run_is_called_one_and_the_comparison_returns_after_it(runs, visit, failing):
    visitor = visit()
    visitor.page.route(failing, lambda route: route.fulfill(status=503))
    tab = visitor.alone("training.html?dag=retrain&run=tuesday&task=prepare")

    expect(tab.get_by_role("status")).to_contain_text("cannot be loadedAirflow answered with 503")
    assert "no longer has" not in tab.inner_text()
    visitor.page.unroute(failing)
    expect(tab.get_by_role("status")).to_have_count(0)
    expect(cells(tab, "largest shift", 1).first).to_have_text("d")


def test_no_table_is_cut_off_and_no_word_is_broken_at_any_width(runs, visit):
    visitor = visit()
    tab = visitor.training_tab("retrain", "tuesday", "train", 0)
    expect(tab).to_contain_text(re.compile("All indexes.*Raw columns"))
    expect(tab.locator("figure .other").first).to_be_attached()

    assert visitor.layout_faults(tab) == {}


# Last, since it changes the runs.
def test_the_champion_is_shown_as_it_was_promoted_after_a_clear_and_after_its_run_is_deleted(runs, visit, airflow):
    champion, visitor = "Champion of line@production", visit()
    promoted = airflow.xcom("retrain", "monday", "train", "rayxla_progress", 1)["curves"]["loss"][-1]

    def shows_the_champion(caveat):
        tab = visitor.alone("training.html?dag=retrain&run=tuesday&task=train&map=1")
        tab.get_by_role("checkbox", name=champion).check()
        value = tab.locator("figure").first.locator(f"[title='{champion}']")
        expect(value).to_contain_text(f" at step {promoted[0]}")
        assert float(value.inner_text().split()[0]) == pytest.approx(promoted[1], 1e-3)
        for address in ("task=train&map=1", "task=prepare"):
            tab = visitor.alone(f"training.html?dag=retrain&run=tuesday&{address}")
            expect(tab.get_by_label("Compare with").locator("option").last).to_have_text(champion)
            tab.get_by_label("Compare with").select_option(label=champion)
            expect(tab.get_by_role("link", name="Open it")).to_have_text(f"Open it ({caveat})")
            expect(cells(tab, "largest shift", 1).first).to_have_text("d")
        models = visitor.alone("models.html")
        expect(models.locator("table .links a").first).to_have_text(f"Training ({caveat})")
        expect(models.locator("figure:has(.name:text-is('loss')) output")).to_contain_text(f" at step {promoted[0]}")

    # The source has Tuesday's file by now, so Monday's tasks get other data. Only the champion's index trains again.
    tasks = {"dag_run_id": "monday", "task_ids": ["prepare", ["train", 1]], "dry_run": False, "only_failed": False}
    airflow.api.post("/dags/retrain/clearTaskInstances", json=tasks).raise_for_status()
    wait_for(lambda: airflow.run_state("retrain", "monday") == "success", "the run to end again", timeout=900)
    assert airflow.xcom("retrain", "monday", "train", "rayxla_progress", 1)["curves"]["loss"][-1] != promoted

    shows_the_champion("has run again since")
    rerun = visitor.alone("training.html?dag=retrain&run=monday&task=train&map=1")
    expect(cells(rerun, "largest shift", 1).first).to_have_text("d")
    airflow.api.delete("/dags/retrain/dagRuns/monday").raise_for_status()
    shows_the_champion("deleted, or hidden from you")
