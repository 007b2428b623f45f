"""The LSTM of OpenAI Baselines. A state is [2 * units]: the cell state, then the hidden state."""

from __future__ import annotations

from collections.abc import Mapping

from train_procgen.runtime.backend import tf


def run_lstm(
    variables: Mapping[str, tf.Variable], x: tf.Tensor, states: tf.Tensor, masks: tf.Tensor | None
) -> tf.Tensor:
    """Return the state after each row of `x`, as [sample, 2 * units].

    `x` holds one sequence for each row of `states`, back to back. The state is zeroed before the
    rows whose mask is 1. Without `masks`, each sequence is a single step.
    """
    recurrent = tf.convert_to_tensor(variables["lstm/wh"])
    inputs = tf.matmul(x, variables["lstm/wx"]) + variables["lstm/b"]

    def step(state: tf.Tensor, its_inputs: tf.Tensor) -> tf.Tensor:
        cell, hidden = tf.split(state, 2, axis=1)
        write, keep, show, new = tf.split(its_inputs + tf.matmul(hidden, recurrent), 4, axis=1)
        cell = tf.sigmoid(keep) * cell + tf.sigmoid(write) * tf.tanh(new)
        return tf.concat([cell, tf.sigmoid(show) * tf.tanh(cell)], axis=1)

    def by_step(rows: tf.Tensor) -> tf.Tensor:
        sequences = tf.reshape(rows, [tf.shape(states)[0], -1, rows.shape[1]])
        return tf.transpose(sequences, [1, 0, 2])

    if masks is None:
        return step(states, inputs)
    after = tf.scan(
        lambda state, now: step(state * (1 - now[1]), now[0]),
        (by_step(inputs), by_step(tf.cast(masks, tf.float32)[:, None])),
        states,
    )
    return tf.reshape(tf.transpose(after, [1, 0, 2]), [-1, states.shape[1]])
