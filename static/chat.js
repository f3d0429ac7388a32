// The chat box, an ordinary client of /v1/chat/completions.

import { $, enable, post, showRows, write } from "./page.js";

const [log, input, select] = ["[role=log]", "input", "select"].map((selector) => $(selector, $("#chat")));
let [messages, running] = [[], null];

export function offerModels(names) {
  const chosen = select.length ? null : names[0]; // at first a loaded one, so that trying it swaps nothing
  showRows(select, names.sort(), (name) => name, write);
  if (chosen) select.selectedIndex = names.indexOf(chosen);
}

function add(kind, text) {
  const line = log.appendChild(Object.assign(document.createElement("p"), { className: kind, textContent: text }));
  log.scrollTop = log.scrollHeight;
  return line;
}

function setRunning(controller) {
  running = controller;
  enable($("#send"), !running);
  enable($("#stop"), running);
  log.setAttribute("aria-busy", Boolean(running));
}

async function stream(body, reasoningBox, reply) {
  const response = await post("v1/chat/completions", { ...body, stream: true }, running.signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    for (const frame of frames.filter((frame) => frame.startsWith("data: {"))) {
      const { error, choices } = JSON.parse(frame.slice("data: ".length));
      if (error) throw new Error(error.message);
      const { reasoning_content: reasoning, content } = choices[0].delta;
      if (reasoning) reasoningBox.append(reasoning);
      if (content) reply.append(content);
    }
    if (following) log.scrollTop = log.scrollHeight;
  }
}

$("#chat form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  const [earlier, asked] = [messages, { role: "user", content: input.value }];
  add("user", asked.content);
  const [reasoningBox, reply] = [add("reasoning", ""), add("assistant", "")];
  input.value = "";
  setRunning(new AbortController());
  try {
    await stream({ model: select.selectedOptions[0]?.dataset.key, messages: [...earlier, asked] }, reasoningBox, reply);
  } catch (error) {
    if (!running.signal.aborted) add("error", error.message);
  }
  // Many templates insist that turns alternate, so a question that got no answer is forgotten.
  if (reply.textContent) earlier.push(asked, { role: "assistant", content: reply.textContent });
  else reply.remove();
  setRunning(null);
});

$("#stop").addEventListener("click", () => running?.abort());
$("#clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
});
