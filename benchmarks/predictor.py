"""The demo's model in a service, against calling its transform and its `predict_step` by hand."""

from airflow_provider_rayxla.local import flights
from benchmarks.harness import report


def run(bench):
    from airflow_provider_rayxla import RayPreprocessOperator, RayXLATrainOperator

    flights.upload(bench.s3)
    shared = {"store": bench.new_store(), "code": flights.examples_folder() / "flights"}
    steps = {"fit": "features:fit_vocabulary", "transform": "features:encode"}
    steps["feature_columns"] = ["year", "month", "day", "hour", "carrier", "origin", "dest"]
    training = {"model": "model:DelayModel", "global_batch_size": 4096, "trainer_kwargs": {"max_epochs": 1}}
    with bench.cluster():
        data = bench.operator(RayPreprocessOperator, source=flights.SOURCE, **steps, **shared)
        training |= {"dataset": data, "object_args": {"vocabulary": data}, "device": "cpu"}
        uri = bench.operator(RayXLATrainOperator, **training, **shared)["checkpoint_uri"]
    first = [[bench.process("first_load.py", uri, *more) for more in ((), ("unchecked",))] for _ in range(bench.rounds)]
    report("A process's first load, with its proofs", *zip(*first, strict=True), "at most 1.1")
    later = [[1000 * seconds for seconds in bench.process("loading.py", uri)] for _ in range(bench.rounds)]
    report("A later load, with its proofs", *zip(*later, strict=True), "at most 1.1", "ms")
    rounds = [bench.process("serving.py", uri) for _ in range(bench.rounds)]
    for case in rounds[0]:
        ours, by_hand = ([1000 * measured[case][index] for measured in rounds] for index in (0, 1))
        count, form = case.split(",")
        report(f"Predictor, {count} row(s), {form}", ours, by_hand, f"at most {1.5 if count == '1' else 1.1}", "ms")
