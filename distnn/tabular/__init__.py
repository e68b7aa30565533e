"""Models of tables, without Spark.

`columns` and `text_forms` read columns, and `statistics` summarises them. `encodings` has a class for each type of
feature column, and `targets` one for each type of label. `fit` and `defaults` choose the encodings, the network and the
training settings. `model` scores rows with the result, and `stage_format` saves it.
"""
