"""The driver's side of a direct transfer, from the learner's device to those of the vLLM replicas.

No copy of a version is staged, so a replica that starts later is served by the learner, while it has that version.
"""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import ray
from ray.exceptions import RayError

from rollout.weight_transfer.base import ReplicaLocation, StreamedWeights, StreamSource, format_phases

_PING_TIMEOUT_SECONDS = 60
_ERROR_TIMEOUT_SECONDS = 5
"""How long a replica whose channel failed may take to report its own error, before it is killed."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DirectUpdate:
    version: int
    source: StreamSource

    def send_to_replicas(self, replicas: Sequence[Any]) -> list[ray.ObjectRef]:
        """Stream the version to `replicas`. One that receives only part of it stays paused, and is killed."""
        handles, call_streamers = {repr(replica): replica for replica in replicas}, self.source.call_streamers
        with self.source.lock:
            connected_ids = call_streamers(methodcaller("list_connected_replicas", self.version))
            locations = _locate_replicas({key: handles[key] for key in handles.keys() - connected_ids})
            offers = call_streamers(methodcaller("offer_channels", locations)) if locations else {}
            calls = {
                key: handle.update_weights.remote(StreamedWeights(self.version, offers.get(key)))
                for key, handle in handles.items()
            }
            failed_ids: Iterable[str] = handles
            try:
                receiver_ids = [key for key in handles if key in connected_ids or key in offers]
                errors, phase_seconds = call_streamers(methodcaller("send_weights", receiver_ids), is_transfer=True)
                failed_ids = errors.keys() | (handles.keys() - receiver_ids)
            finally:
                for key in failed_ids:
                    ray.wait([calls[key]], timeout=_ERROR_TIMEOUT_SECONDS)
                    ray.kill(handles[key])  # vLLM's layerwise reload cannot be repeated after an interruption.
        log.debug("The learner sent version %d: %s. Errors: %s", self.version, format_phases(phase_seconds), errors)
        return list(calls.values())


def publish_update(source: StreamSource, version: int, replicas: Sequence[Any]) -> DirectUpdate:
    """Label the current weights of `source` as `version`, and drop its channels to all replicas but `replicas`."""
    source.call_streamers(methodcaller("publish_version", version, list(map(repr, replicas))))
    return DirectUpdate(version, source)


def _locate_replicas(handles: dict[str, Any]) -> dict[str, ReplicaLocation]:
    """Return the locations of the `handles` that respond, so that the learner does not wait for a dead replica."""
    locations = {}
    for key, handle in handles.items():
        with suppress(RayError):
            locations[key] = ray.get(handle.get_location.remote(), timeout=_PING_TIMEOUT_SECONDS)
    return locations
