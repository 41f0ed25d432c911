"""Where the next request may go: within the counts, and not where one was just refused."""

import dataclasses
import random
from collections.abc import Mapping

from tpufit.cloud.fleet import Fleet
from tpufit.errors import TpufitError

_QUOTA_REFUSALS_TO_CLOSE = 6


@dataclasses.dataclass
class Pool:
    """The on-demand or the spot TPUs of one zone."""

    zone: str
    spot: bool
    refusals: int = 0
    quota_refusals: int = 0
    rests_until: float = 0.0
    error: TpufitError | None = None
    is_closed: bool = False

    def __str__(self) -> str:
        return f"{'spot' if self.spot else 'on-demand'} in {self.zone}"


class Pools:
    def __init__(self, fleet: Fleet) -> None:
        self._poll = fleet.poll_seconds
        self._limits = {False: fleet.on_demand, True: fleet.spot}
        zones = {False: fleet.zones, True: fleet.spot_zones}
        self.all = [
            Pool(zone, spot) for spot in zones if self._limits[spot] for zone in zones[spot]
        ]

    def find(self, zone: str, spot: bool) -> Pool:
        """An earlier supervisor may have used a pool that this one does not; that is a stand-in."""
        matches = (pool for pool in self.all if (pool.zone, pool.spot) == (zone, spot))
        return next(matches, Pool(zone, spot))

    def open_to(self, held: Mapping[str, bool], now: float) -> list[Pool]:
        """The pools that may be asked, best first. `held` says of each resource if it is spot."""
        taken = list(held.values())
        usable = (
            pool
            for pool in self.all
            if not pool.is_closed
            and now >= pool.rests_until
            and taken.count(pool.spot) < self._limits[pool.spot]
        )
        return sorted(usable, key=lambda pool: pool.refusals)

    def refused(self, pool: Pool, error: TpufitError, now: float, *, holds_any: bool) -> None:
        """Rest the pool for twice as long as last time, or close it if asking again is useless."""
        pool.error = error
        if now >= pool.rests_until:  # Refusals of one burst of requests count once.
            rest = self._poll * min(2 ** (pool.refusals + 1), 60)
            pool.rests_until = now + rest * random.uniform(1, 1.25)
            pool.refusals += 1
            is_hopeless = error.code == "quota" and not holds_any
            pool.quota_refusals = pool.quota_refusals + 1 if is_hopeless else 0
        pool.is_closed = (
            error.code in ("cloud-denied", "cloud-refused")
            or pool.quota_refusals >= _QUOTA_REFUSALS_TO_CLOSE
        )

    def granted(self, pool: Pool) -> None:
        pool.refusals = pool.quota_refusals = 0

    def freed(self, pool: Pool) -> None:
        """A TPU of ours has gone, so the quota that it held is there again."""
        if pool.error and pool.error.code == "quota":
            pool.rests_until = 0.0
