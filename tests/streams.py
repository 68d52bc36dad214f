"""Batches for `Model`, from tables whose right answers are known."""

import numpy as np
import pandas as pd

import pyro_vcl as vcl


def taught(batches, **arguments):
    model = vcl.Model("y", **arguments)
    for batch in batches:
        model.learn(batch)
    return model


def parts(frame, cuts):
    return [frame.iloc[rows] for rows in np.array_split(range(len(frame)), cuts)]


def noisy_classes(random, rows):
    """And each row's true chance of the class 1."""
    frame = pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"])
    chance = 1 / (1 + np.exp(1 - 1.5 * frame.a + np.abs(frame.b)))
    return frame.assign(y=(random.random(rows) < chance).astype(int)), chance


def line(random, rows, noise=1.0):
    frame = pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"])
    return frame.assign(y=frame.a + frame.b + random.normal(0, noise, rows))


def covered(predicted, y):
    return y.between(predicted.lower, predicted.upper)
