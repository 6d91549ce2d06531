// Plays the videos of a timeline on its clock, as excerpts that the server encodes on request.

import { createTimeSlider } from "./clock.js";
import { createAlert, createButton, createElement } from "./dom.js";

const EXCERPT_SECONDS = 20;
// The last frame of a clip starts before its end.
const END_TOLERANCE_SECONDS = 0.001;

const isPlayable = ({ kind }) => kind === "video" || kind === "sound";
const getEnd = ({ onset, duration }) => onset + duration;

/** Returns {element, load}, or null if no clip has a file. Nothing is requested before `load` or a change of the clock. */
export function createFilmPlayer(clock, signal) {
  if (!clock.clips.some(isPlayable)) return null;
  const video = createElement("video", { playsinline: true, "aria-label": "The film" });
  const [status, alert] = [createElement("small"), createAlert()];
  const playButton = createButton("Play", () => setPlaying(!isPlaying));
  // `excerptOnset` is the time of the clock at the excerpt's first frame.
  let [clip, excerptOnset, isPlaying] = [null, 0, false];

  function showStatus() {
    status.textContent = `${clock.seconds.toFixed(1)} s · ${clip ? `${clip.name} at ${(clock.seconds - clip.onset + clip.start).toFixed(1)} s` : "no video at this time"}`;
  }

  function seekVideo() {
    clip = clock.clips.find((candidate) => isPlayable(candidate) && candidate.onset <= clock.seconds && clock.seconds < getEnd(candidate) - END_TOLERANCE_SECONDS);
    video.classList.toggle("blank", !clip);
    showStatus();
    if (!clip) return setPlaying(false);
    const videoSeconds = clock.seconds - clip.onset + clip.start;
    const excerptStart = EXCERPT_SECONDS * Math.floor((videoSeconds + END_TOLERANCE_SECONDS) / EXCERPT_SECONDS);
    const url = `/videos/${clip.video}/excerpt?start=${excerptStart}&duration=${EXCERPT_SECONDS}&sound=${clip.kind === "sound"}`;
    if (video.getAttribute("src") !== url || video.error) [video.src, alert.textContent] = [url, ""];
    excerptOnset = clip.onset - clip.start + excerptStart;
    video.currentTime = Math.max(0, videoSeconds - excerptStart);
    // A later seek or pause rejects this promise, and `onerror` reports real failures.
    if (isPlaying) video.play().catch(() => {});
  }

  /** Plays from the first time, at or after `seconds`, that has a video. */
  function playFrom(seconds) {
    const nextClip = clock.clips.find((candidate) => isPlayable(candidate) && seconds < getEnd(candidate) - 2 * END_TOLERANCE_SECONDS);
    if (nextClip) clock.setTime(Math.max(seconds, nextClip.onset));
    else setPlaying(false);
  }

  function setPlaying(shouldPlay) {
    [isPlaying, playButton.textContent] = [shouldPlay, shouldPlay ? "Pause" : "Play"];
    if (!shouldPlay) return video.pause();
    const isAtEnd = clock.seconds >= getEnd(clock.clips.findLast(isPlayable)) - 0.5;
    playFrom(isAtEnd ? clock.times[0] : clock.seconds);
  }

  video.ontimeupdate = () => {
    if (!isPlaying || !clip || video.seeking || video.readyState < video.HAVE_CURRENT_DATA) return;
    const seconds = excerptOnset + video.currentTime;
    if (seconds >= getEnd(clip)) return playFrom(getEnd(clip));
    clock.setTime(seconds, video);
    showStatus();
  };
  video.onended = () => isPlaying && video.ended && playFrom(Math.min(excerptOnset + EXCERPT_SECONDS, getEnd(clip)));
  video.onerror = () => {
    setPlaying(false);
    alert.textContent = `${clip?.name ?? "The video"} could not be played.`;
  };
  clock.subscribe((source) => source !== video && seekVideo());
  signal.addEventListener("abort", () => setPlaying(false));

  const slider = createTimeSlider(clock, "any");
  slider.ariaLabel = "Film position";
  const element = createElement("div", { class: "film" }, video, createElement("div", { class: "transport" }, playButton, slider), status, alert);
  return { element, load: () => video.src || seekVideo() };
}
