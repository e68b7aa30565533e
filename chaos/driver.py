"""The user's program, which is run again whenever it has been killed: `python -m chaos.driver FOLDER`."""

import json
import logging
import sys
from pathlib import Path

from chaos import leftovers, workload
from chaos.faults import Saboteur
from distnn.callbacks import Callback
from distnn.spark import SparkTrainer


class EpochsSeen(Callback):
    def __init__(self):
        self.epochs = []

    def on_epoch_end(self, record):
        self.epochs.append(record["epoch"])


def main(folder):
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("distnn").setLevel(logging.INFO)
    settings = json.loads((folder / "settings").read_text())
    saboteur, seen = Saboteur(folder), EpochsSeen()
    saboteur.claim_driver()
    spark = workload.start_cluster(settings.pop("executors"), config={"spark.local.dir": str(folder / "spark")})
    _, digest = workload.fit(
        SparkTrainer, transform=[saboteur], callbacks=[seen], checkpoint_dir=folder / "checkpoints", **settings
    )
    left = leftovers.lasting(lambda: leftovers.after_fit(spark, folder))
    (folder / "result").write_text(json.dumps({"digest": digest, "epochs_seen": seen.epochs, "left": left}))
    spark.stop()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
