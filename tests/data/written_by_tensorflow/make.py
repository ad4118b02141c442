"""Writes `squares` beside this file, as TFRecords. It needs TensorFlow, so the tests read its output."""

from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

if __name__ == "__main__":
    tfds.dataset_builders.store_as_tfds_dataset(
        name="squares",
        version="1.0.0",
        features=tfds.features.FeaturesDict(
            {
                "image": tfds.features.Image(shape=(2, 2, 1)),
                "label": tfds.features.ClassLabel(num_classes=3),
                "name": tfds.features.Text(),
            }
        ),
        split_datasets={
            "train": [
                (i, {"image": np.full((2, 2, 1), 10 * i, np.uint8), "label": i % 3, "name": f"square {i}"})
                for i in range(10)
            ]
        },
        data_dir=Path(__file__).parent,
        download_config=tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False),
    )
