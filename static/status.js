// Follows /ws/status and shows each message.

import { chart } from "./chart.js";
import { offerModels } from "./chat.js";
import { hasKey, isRefused, keyHeaders, keyProtocols, setKey } from "./key.js";
import { showJobs } from "./jobs.js";
import { $, enable, isEnabled, post, showRows, write } from "./page.js";

const [SILENCE_MS, RETRY_MS] = [8000, 1000];
const SHOWN_MISSES = 4;
const ACTIONS = { load: ["asleep", "unloaded"], sleep: ["loaded"], unload: ["loaded", "loading", "asleep"] };
const CHARTS = {
  rates: { top: 10 },
  queues: { top: 2 },
  first_tokens: { dots: true, top: 100, label: (ms) => seconds(ms / 1000), margin: 48 },
  cache_hits: { dots: true, top: 100, label: (y) => `${y}%`, margin: 40 },
  drafts: { dots: true, top: 100, label: (y) => `${y}%`, margin: 40 },
  mems: { top: 0.1, least: 0.01, label: (y) => `${y} GiB`, margin: 54 },
};
const charts = Object.entries(CHARTS).map(([name, options]) => [name, chart($(`#${name} figure`), options)]);

const number = (value, digits = 0) => value?.toLocaleString("en", { maximumFractionDigits: digits }) ?? "–";
const percent = (share) => (Number.isFinite(share) ? `${number(100 * share)}%` : "–");
const seconds = (s) => (s == null ? "–" : s < 1 ? `${number(1000 * s)} ms` : `${number(s, s < 10 ? 2 : 1)} s`);
const bytes = (n) => (n < 2 ** 30 ? `${number(n / 2 ** 20, n < 1e7 ? 1 : 0)} MiB` : `${number(n / 2 ** 30, 1)} GiB`);
const endTime = (request) => new Date(1000 * (request.arrived + request.total_s)).toTimeString().slice(0, 8);
const requestKey = (request) => `${request.number} ${request.arrived}`;

function showState(element, state, more = "") {
  element.dataset.state = state;
  write(element, state + more);
}

function showTiles({ rates, queues, requests, totals, generated_tokens, guesses }) {
  const drafted = guesses.accepted + guesses.rejected || 0;
  const waits = requests.map((each) => each.first_token_s).filter((s) => s !== null).sort((a, b) => a - b);
  const tiles = {
    rates: [number(rates[0].y.at(-1)), `${number(generated_tokens)} in all`],
    queues: [number(queues[0].y.at(-1)), `${number(queues[1].y.at(-1))} waiting`],
    first_tokens: [seconds(waits[waits.length >> 1]), `median of ${waits.length}`],
    cache_hits: [percent(totals.cached_tokens / totals.prompt_tokens), `of ${number(totals.prompt_tokens)} tokens`],
    drafts: [percent(guesses.accepted / drafted), `of ${number(drafted)} tokens`],
  };
  for (const name in tiles) tiles[name].forEach((text, place) => write($(`#${name} p`).children[place], text));
}

function describeExperts({ host_bytes, cache_bytes, cached_share, hit_rate }) {
  return [
    `${bytes(host_bytes)} of experts on the host`,
    cache_bytes && `${percent(cached_share)} of them cached in ${bytes(cache_bytes)}`,
    hit_rate !== null && `${percent(hit_rate)} expert hits`,
  ];
}

function showModels({ models, admin }) {
  const list = $("#models ul");
  // Loaded models come first, but no row moves under the pointer or the focus.
  if (list.matches(":hover, :focus-within")) {
    const places = new Map([...list.children].map((row, place) => [row.dataset.key, place]));
    models.sort((a, b) => (places.get(a.name) ?? places.size) - (places.get(b.name) ?? places.size));
  }
  showRows(list, models, (model) => model.name, (row, model) => {
    const details = [
      model.stage,
      model.running && `${model.running} running`,
      model.waiting && `${model.waiting} waiting`,
      model.context_tokens && `${number(model.context_tokens)} context`,
      model.weight_bytes && `${bytes(model.weight_bytes)} weights`,
      model.cache_bytes && `${bytes(model.cache_bytes)} cache, ${percent(model.cache_in_use)} in use`,
      model.split.length && `layers: ${model.split.map((share) => `${share.layers} on ${share.device}`).join(", ")}`,
      ...(model.experts ? describeExperts(model.experts) : []),
    ];
    write($(".name", row), model.name);
    write($(".detail", row), details.filter(Boolean).join(" · "));
    showState($(".state", row), model.state, model.state === "loading" ? ` ${percent(model.progress)}` : "");
    $("progress", row).value = model.progress;
    for (const button of row.querySelectorAll("button")) {
      button.setAttribute("aria-label", `${button.textContent} ${model.name}`);
      enable(button, admin && ACTIONS[button.value].includes(model.state));
    }
  });
}

function showMemory({ devices, asleep_bytes, prompt_cache_bytes, host_expert_bytes }) {
  showRows($("#mems ul"), devices, (device) => device.label, (row, device) => {
    const uses = { Weights: device.weight_bytes, Cache: device.cache_bytes, Workspace: device.workspace_bytes };
    const used = Object.values(uses).reduce((sum, each) => sum + each);
    write($(".name", row), device.label === "cpu" ? "CPU" : `${device.label} · ${device.name}`);
    write($(".detail", row), `${bytes(used)} of ${bytes(device.total_bytes)}`);
    Object.entries(uses).forEach(([use, size], place) => {
      $(".meter", row).children[place].style.width = `${(100 * size) / device.total_bytes}%`;
      write($(".legend", row).children[place], `${use} ${bytes(size)}`);
    });
  });
  const experts = host_expert_bytes ? `${bytes(host_expert_bytes)} of experts, ` : "";
  write($("#host"), `On the host: ${experts}${bytes(asleep_bytes)} asleep, ${bytes(prompt_cache_bytes)} of prompt cache`);
}

function describeMiss({ divergence, prompt_tokens }) {
  return `Parted from an earlier prompt at token ${number(divergence.position)} of ${number(prompt_tokens)}`;
}

function showMisses(requests) {
  const missed = requests.filter((each) => each.divergence).slice(0, SHOWN_MISSES);
  showRows($("#misses ul"), missed, requestKey, (row, each) => {
    const { words, earlier_request } = each.divergence;
    const details = [endTime(each), each.model, each.tenant, `request ${each.number} after ${earlier_request}`];
    write($(".name", row), describeMiss(each));
    write($(".detail", row), details.filter(Boolean).join(" · "));
    $("dl", row).hidden = !words; // an admin gets none of another tenant's
    if (!words) return;
    const showBreaks = (text) => text.replace(/\r?\n/g, "↵");
    for (const shared of row.querySelectorAll("dd span")) write(shared, showBreaks(words.before));
    write($("del", row), showBreaks(words.earlier));
    write($("ins", row), showBreaks(words.current));
  });
}

function showRequests(requests) {
  showRows($("#requests tbody"), requests, requestKey, (row, each) => {
    const cells = [
      endTime(each),
      each.model || "–",
      each.outcome.replaceAll("_", " ") + (each.cause ? ` (${each.cause})` : ""),
      ...[each.prompt_tokens, each.cached_tokens, each.completion_tokens].map((tokens) => number(tokens)),
      ...[each.queued_s, each.first_token_s, each.total_s].map(seconds),
      number(each.tokens_per_s, each.tokens_per_s < 10 ? 1 : 0),
      each.tenant,
    ];
    cells.forEach((text, place) => write(row.cells[place], text));
    row.cells[1].title = each.model;
    row.cells[2].dataset.state = each.outcome;
    row.cells[4].classList.toggle("missed", Boolean(each.divergence));
    row.cells[4].title = each.divergence ? describeMiss(each) : "";
  });
}

function show(message) {
  showState($("#health"), message.status);
  showTiles(message);
  showModels(message);
  offerModels(message.models.map((model) => model.name));
  showMemory(message);
  showJobs(message.jobs);
  showMisses(message.requests);
  showRequests(message.requests);
  for (const [name, draw] of charts) draw(message[name]);
}

// A link that dies without closing shows only as silence.
function connect() {
  const socket = new WebSocket(new URL("ws/status", location.href).href.replace(/^http/, "ws"), keyProtocols());
  $("#forget").hidden = !hasKey();
  let watchdog = setTimeout(retry, SILENCE_MS);
  async function retry() {
    clearTimeout(watchdog);
    socket.onmessage = socket.onclose = null;
    socket.close();
    showState($("#health"), "disconnected");
    const next = setTimeout(connect, RETRY_MS);
    if (await isRefused()) askForKey(next);
  }
  socket.onclose = retry;
  socket.onmessage = ({ data }) => {
    clearTimeout(watchdog);
    watchdog = setTimeout(retry, SILENCE_MS);
    show(JSON.parse(data));
  };
}

function askForKey(next) {
  clearTimeout(next);
  if (!$("#key").hidden) return;
  write($("#key .error"), hasKey() ? "The server does not accept that key." : "");
  setKey(null);
  [$("#key").hidden, $("#forget").hidden] = [false, true];
  $("#key input").focus();
}

// A reload leaves nothing of the last key's holder on the page.
function useKey(key) {
  setKey(key);
  location.reload();
}

$("#key form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("#key input").value.trim());
});
$("#forget").addEventListener("click", () => useKey(null));
// A link cannot carry the key.
$("a[href=metrics]").addEventListener("click", async (event) => {
  if (!hasKey()) return;
  event.preventDefault();
  const text = await (await fetch("metrics", { headers: keyHeaders() })).text();
  location = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
});

$("#models ul").addEventListener("click", async ({ target }) => {
  if (!target.matches("button") || !isEnabled(target)) return;
  const [model, alert] = [target.closest("li").dataset.key, $("#models .error")];
  write(alert, "");
  target.ariaBusy = true; // it may wait for running requests
  await post(target.value, { model }).catch((error) => write(alert, error.message));
  target.ariaBusy = false;
});

connect();
