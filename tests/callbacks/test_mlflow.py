import functools
import shutil

import numpy as np
import pytest

from distnn import Trainer, nn, optim
from distnn.callbacks import MLflow
from tests.train.helpers import Epochs, complain, interrupt, rows, trained


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        import mlflow

        mlflow.set_tracking_uri(f"sqlite:///{folder}/runs.db")
        yield mlflow
        assert mlflow.active_run() is None
        mlflow.set_tracking_uri(None)


def logged(mlflow, run_id, name):
    return sorted((each.step, each.value) for each in mlflow.MlflowClient().get_metric_history(run_id, name))


def curve(history, name):
    return [(record["epoch"], record[name]) for record in history.epochs]


def test_a_fit_is_a_run_with_its_settings_and_records(mlflow):
    tracker = MLflow("first")
    history = trained(rows(), 3, rows(30, seed=1), callbacks=[tracker]).history
    run = mlflow.get_run(tracker.run_id)
    assert (run.info.run_name, run.info.status, mlflow.active_run()) == ("first", "FINISHED", None)
    assert {"batch_size": "16", "replicas": "2", "parameters": "99"}.items() <= run.data.params.items()
    assert run.data.params["optimizer"].startswith("Adam(")
    assert {"epoch": 3, **run.data.metrics} == history.epochs[-1]
    for name in "loss", "val_accuracy":
        assert logged(mlflow, tracker.run_id, name) == curve(history, name)

    first = tracker.run_id
    trained(rows(), 1, callbacks=[tracker])
    assert tracker.run_id != first


def test_the_users_own_run_is_used_and_left_open(mlflow):
    with mlflow.start_run() as run:
        mlflow.log_param("batch_size", "mine")
        history = trained(rows(), 2, callbacks=[MLflow()]).history
        assert mlflow.get_run(mlflow.active_run().info.run_id).info.status == "RUNNING"
    assert logged(mlflow, run.info.run_id, "loss") == curve(history, "loss")


def test_each_fit_in_one_active_run_has_its_own_parameters_and_curves(mlflow):
    trackers = [MLflow() for _ in range(3)]
    trainers = [
        Trainer(nn.Linear(1, 1), nn.MSELoss(), optim.SGD(lr=lr), callbacks=[tracker])
        for lr, tracker in zip((0.1, 0.001, 0.001), trackers)
    ]
    with mlflow.start_run() as run:
        for epochs in 2, 3:  # The second time, each goes on.
            histories = [trainer.fit((np.ones((4, 1)), np.ones((4, 1))), epochs) for trainer in trainers]
        assert mlflow.active_run().info.run_id == run.info.run_id == trackers[0].run_id
    for lr, tracker, history in zip((0.1, 0.001, 0.001), trackers, histories):
        own = mlflow.get_run(tracker.run_id)
        assert f"lr={lr}," in own.data.params["optimizer"] and own.info.status == "FINISHED"
        assert logged(mlflow, tracker.run_id, "loss") == curve(history, "loss")
    assert mlflow.get_parent_run(trackers[1].run_id).info.run_id == run.info.run_id


def test_a_secret_in_the_recipe_is_in_neither_the_parameters_nor_the_checkpoints(mlflow, tmp_path):
    tracker, step = MLflow(), functools.partial(lambda batch, rng, source: batch, source="s3://KEY:s3cret@bucket/a")
    trained(rows(), 1, augment=[step], callbacks=[tracker], checkpoint_dir=tmp_path)
    assert "s3cret" not in f"{mlflow.get_run(tracker.run_id).data.params} {next(tmp_path.iterdir()).read_bytes()}"


@pytest.mark.parametrize(("fault", "status"), [(complain, "FAILED"), (interrupt, "KILLED")])
def test_a_resumed_fit_goes_on_in_its_run_with_each_epoch_once(mlflow, tmp_path, fault, status):
    first, second = MLflow(), MLflow()
    trained(rows(), 2, callbacks=[first], checkpoint_dir=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises((ValueError, KeyboardInterrupt)):
        trained(rows(), 5, callbacks=[MLflow(), Epochs({3: fault})], checkpoint_dir=tmp_path / "a")
    assert mlflow.get_run(first.run_id).info.status == status
    history = trained(rows(), 5, callbacks=[second], checkpoint_dir=tmp_path / "b").history
    assert second.run_id == first.run_id and mlflow.get_run(first.run_id).info.status == "FINISHED"
    assert logged(mlflow, first.run_id, "loss") == curve(history, "loss")


def test_a_deleted_run_does_not_stop_a_resume(mlflow, tmp_path, caplog):
    first, second = MLflow(), MLflow()
    trained(rows(), 1, callbacks=[first], checkpoint_dir=tmp_path)
    mlflow.delete_run(first.run_id)
    history = trained(rows(), 2, callbacks=[second], checkpoint_dir=tmp_path).history
    assert logged(mlflow, second.run_id, "loss") == curve(history, "loss")[1:] and first.run_id in caplog.text


def test_a_resume_in_another_experiment_begins_a_run_there(mlflow, tmp_path):
    first, second = MLflow(), MLflow()
    trained(rows(), 1, callbacks=[first], checkpoint_dir=tmp_path)
    other = mlflow.set_experiment("other")
    try:
        trained(rows(), 2, callbacks=[second], checkpoint_dir=tmp_path)
    finally:
        mlflow.set_experiment("Default")
    assert mlflow.get_run(second.run_id).info.experiment_id == other.experiment_id


def test_a_metrics_name_is_made_one_that_mlflow_takes(mlflow):
    tracker = MLflow()
    tracker.settings = {}
    tracker.on_fit_begin()
    tracker.on_epoch_end({"epoch": 1, "loss": 0.5, "val_hit@10": 0.25})
    tracker.on_fit_end()
    assert mlflow.get_run(tracker.run_id).data.metrics == {"loss": 0.5, "val_hit_10": 0.25}
