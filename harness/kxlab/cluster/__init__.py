"""Runs targets on a Dask cluster.

    dispatch -> worker_connection  ==  Dask's scheduler  ==  relay -> agent
             the client                                         a worker

A run has one Dask task on each worker: the relay, which starts an agent and forwards its messages.
The agent is a separate process that runs targets as a local run does, so a run's state and failures
end with it. Only `dispatch`, `worker_connection`, `relay` and `access` import Dask.
"""
