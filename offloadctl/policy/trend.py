"""The room to plan with: it falls at once and rises slowly, so that noise moves nothing."""

from dataclasses import dataclass, replace

FIRST_PATIENCE_STEPS = 4
LONGEST_PATIENCE_STEPS = 1024


@dataclass(frozen=True, slots=True)
class Trend:
    """The least room seen lately, given one observation a step."""

    room_bytes: int
    patience_steps: int = FIRST_PATIENCE_STEPS
    """How long more room must last before it is believed."""
    tight_steps: int = 0
    calm_steps: int = 0
    calm_room_bytes: int = 0
    """The least room during the calm steps."""
    hopeful: bool = False
    """Whether the last change was a rise."""

    @staticmethod
    def following(trend: "Trend | None", room_bytes: int, noise_bytes: int) -> "Trend":
        return trend.after_step(room_bytes, noise_bytes) if trend else Trend(room_bytes)

    def at_most(self, room_bytes: int) -> "Trend":
        """With one more observation of the same step, which also has to last before room is believed."""
        calm_room_bytes = min(self.calm_room_bytes, room_bytes)
        return replace(self, room_bytes=min(self.room_bytes, room_bytes), calm_room_bytes=calm_room_bytes)

    def after_step(self, room_bytes: int, noise_bytes: int) -> "Trend":
        if room_bytes > self.room_bytes + noise_bytes:
            return self._after_calm_step(room_bytes)
        if self.hopeful and room_bytes < self.room_bytes - noise_bytes:
            # The pressure came back, as rare long batches do: wait longer next time.
            return Trend(room_bytes, min(4 * self.patience_steps, LONGEST_PATIENCE_STEPS), tight_steps=1)
        # Pressure that lasts is no spike, so its end can be believed as soon as ever.
        lasts = not self.hopeful and self.tight_steps + 1 >= FIRST_PATIENCE_STEPS
        patience_steps = FIRST_PATIENCE_STEPS if lasts else self.patience_steps
        # Room that creeps down would otherwise cost a move at every step.
        least_bytes = min(room_bytes, self.room_bytes - noise_bytes // 2 * (room_bytes < self.room_bytes))
        return Trend(least_bytes, patience_steps, self.tight_steps + 1, hopeful=self.hopeful)

    def _after_calm_step(self, room_bytes: int) -> "Trend":
        calm_room_bytes = min(room_bytes, self.calm_room_bytes) if self.calm_steps else room_bytes
        if self.calm_steps + 1 < self.patience_steps:
            return replace(
                self, tight_steps=0, calm_steps=self.calm_steps + 1, calm_room_bytes=calm_room_bytes
            )
        return Trend(calm_room_bytes, self.patience_steps, hopeful=True)
