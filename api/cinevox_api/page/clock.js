// The one clock of the film, the plotted time series and the map of a time series.

import { createElement } from "./dom.js";

/** `runs` and `clips` are those of /results/{id}/timeline. `times` has the seconds of each volume. */
export function createClock({ runs, clips }) {
  const times = runs.flatMap(({ start, tr, volumes }) => Array.from({ length: volumes }, (_, index) => start + index * tr));
  const listeners = new Set();
  const clock = {
    runs,
    clips,
    times,
    seconds: times[0],

    /** `source` identifies the caller, so that it can ignore its own change. */
    setTime(seconds, source) {
      clock.seconds = Math.min(times.at(-1) + runs.at(-1).tr, Math.max(times[0], seconds));
      for (const listener of listeners) listener(source);
    },

    /** Returns a function that removes `listener`. */
    subscribe(listener) {
      listeners.add(listener);
      return () => listeners.delete(listener);
    },

    /** The tolerance is for the rounding of a slider's value. */
    getVolumeIndex: () => times.findLastIndex((time) => time <= clock.seconds + 1e-6),
  };
  return clock;
}

export function createTimeSlider(clock, step) {
  const slider = createElement("input", { type: "range", min: clock.times[0], max: clock.times.at(-1) + 1e-6, step, value: clock.seconds });
  slider.oninput = () => clock.setTime(slider.valueAsNumber, slider);
  clock.subscribe((source) => {
    if (source !== slider) slider.value = clock.seconds;
  });
  return slider;
}
