// The job list, updated by polling. The view of a single job redirects to its result.

import * as api from "./api.js";
import { openDeleteDialog } from "./dialogs.js";
import { createAlert, createElement, createLink, createPlaceholder, createRecordTable, createSection, formatTimestamp, setChildren } from "./dom.js";
import { createRowButton } from "./feedback.js";
import { canWrite } from "./session.js";

const RECENT_JOB_COUNT = 100;

const isActive = (job) => job.state === "queued" || job.state === "running";
const getJobName = (job) => job.name ?? job.label;

/** Navigates to the job or its result, unless the user has left the view of `signal`. */
export function openJob(job, signal) {
  if (!signal.aborted) location.hash = job.result ? `#/results/${job.result}` : `#/jobs/${job.id}`;
}

export async function renderJobsView({ id, signal }) {
  const [tableContainer, workerContainer, hint, pollAlert] = [createElement("div"), createElement("div"), createElement("p", { class: "muted" }), createAlert()];
  const rows = new Map();
  let [renderedIds, renderedState] = [undefined, undefined];

  async function refreshJobs() {
    const [jobs, { items: workers }] = await Promise.all([id ? Promise.all([api.fetchJson(`/jobs/${id}`)]) : fetchRecentJobs(), api.fetchJson("/workers")]);
    if (id && jobs[0].result && !signal.aborted) return location.replace(`#/results/${jobs[0].result}`);
    setChildren(workerContainer, workers.length ? !id && createWorkerSection(workers) : createElement("p", { class: "note" }, "No worker is running, so jobs stay queued."));
    if (id && jobs[0].state !== renderedState) setChildren(hint, describeJobState(jobs[0]), " See ", createLink("#/jobs", "all jobs"), ".");
    renderedState = jobs[0]?.state;
    for (const job of jobs) {
      if (!rows.has(job.id)) rows.set(job.id, createJobRow(signal, () => id && !signal.aborted && location.replace("#/jobs")));
      rows.get(job.id).updateCells(job);
    }
    // Rebuilding the table resets the keyboard focus, so do it only if the rows changed.
    const jobIds = String(jobs.map((job) => job.id));
    if (jobIds === renderedIds) return;
    renderedIds = jobIds;
    const placeholder = createPlaceholder("There are no jobs yet. ", canWrite() && [createLink("#/analyse", "Start an analysis"), "."]);
    setChildren(tableContainer, jobs.length ? createRecordTable(["Job", "State", "Created", ""], jobs.map((job) => rows.get(job.id).cells)) : placeholder);
  }

  async function pollJobs() {
    while (!signal.aborted) {
      await new Promise((resolve) => setTimeout(resolve, id && isActive({ state: renderedState }) ? 250 : 1000));
      if (!signal.aborted && !document.hidden) await refreshJobs().then(() => setChildren(pollAlert), (error) => setChildren(pollAlert, error.message));
    }
  }

  await refreshJobs();
  pollJobs();
  return [createElement("h1", {}, id ? "Job" : "Jobs"), workerContainer, createElement("section", {}, pollAlert, tableContainer, id && hint)];
}

function describeJobState(job) {
  if (isActive(job)) return "The result opens when it is ready. The job continues if you leave.";
  return job.state === "cancelled" ? "The job was cancelled, and has no result." : "The job failed, and has no result.";
}

const createWorkerSection = (workers) =>
  createSection("Workers", createRecordTable(["Host", "Device", "Queues"], workers.map(({ host, device, queues }) => [host, device, queues.join(", ")])));

async function fetchRecentJobs() {
  const pages = await Promise.all(["/jobs?state=running", `/jobs?limit=${RECENT_JOB_COUNT}`].map(api.fetchJson));
  return [...new Map(pages.flatMap((page) => page.items).map((job) => [job.id, job])).values()];
}

function createJobActions(job, signal, onDeleted) {
  const name = getJobName(job);
  if (job.result) return createLink(`#/results/${job.result}`, "Open");
  if (!canWrite()) return null;
  if (isActive(job)) return createRowButton("Cancel", name, () => api.postJson(`/jobs/${job.id}/cancel`));
  // Parsing the request would reorder its integer keys, and could reverse a contrast.
  const fetchRequest = async () => (await api.sendRequest("GET", `/jobs/${job.id}/request`)).blob();
  const resubmitJob = async () => openJob(await api.postJson(job.route, await fetchRequest()), signal);
  return [job.route && createRowButton("Run again", name, resubmitJob), createRowButton("Delete", name, () => openDeleteDialog("/jobs", { id: job.id, name }, onDeleted))];
}

function createJobRow(signal, onDeleted) {
  const [name, detail, state, created, actions] = ["span", "small", "span", "span", "span"].map((tag) => createElement(tag));
  const progressBar = createElement("progress", { "aria-label": "Progress" });
  const updateCells = (job) => {
    name.textContent = getJobName(job);
    Object.assign(progressBar, { value: job.progress, hidden: !isActive(job) });
    Object.assign(detail, { textContent: job.error ?? job.stage ?? "", className: job.error ? "state-failed" : "" });
    if (state.textContent === job.state) return;
    // The Cancel button keeps the keyboard focus when a queued job starts.
    if (!(isActive(job) && state.textContent)) setChildren(actions, createJobActions(job, signal, onDeleted));
    Object.assign(state, { textContent: job.state, className: `state-${job.state}` });
    created.textContent = formatTimestamp(job.created_at);
  };
  return { updateCells, cells: [[name, detail], [state, " ", progressBar], created, actions] };
}
