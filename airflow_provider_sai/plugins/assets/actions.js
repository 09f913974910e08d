
// The action buttons. Each sends a POST request with the page's CSRF token.

const TOAST_DURATION_MS = 12000;

/** The sandboxed iframe can't open a window, so the form is added to Airflow's page. No script reads the live link. */
function postInNewTab(url, fields) {
  const owner = airflowDocument ?? document;
  const form = Object.assign(owner.createElement("form"), { method: "post", action: url, target: "_blank", hidden: true });
  for (const [name, value] of fields) form.append(Object.assign(owner.createElement("input"), { name, value }));
  owner.body.appendChild(form).submit();
  form.remove();
}

function confirmAction(confirmation, label) {
  const dialog = findElement("dialog");
  dialog.querySelector("p").textContent = confirmation;
  dialog.querySelector(".primary").textContent = label;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

function showToast(text, severity) {
  const toast = Object.assign(findElement("#toast"), { textContent: text, className: `notice ${severity}`, hidden: false });
  toast.onclick = () => (toast.hidden = true);
  clearTimeout(showToast.timer);
  if (severity === "success") showToast.timer = setTimeout(toast.onclick, TOAST_DURATION_MS);
}

// A refresh can change a button between pointerdown and click. Ignore the click if its turn has changed.
let pressedTurnId = null;
document.addEventListener("pointerdown", ({ target }) => (pressedTurnId = target.closest("[data-action]")?.dataset.turn));

document.addEventListener("click", async ({ target, detail }) => {
  const button = target.closest("[data-action]");
  if (!button || (detail && pressedTurnId !== button.dataset.turn)) return;
  const { action, turn, run, confirmation, newTab } = button.dataset;
  const url = new URL(action, location);
  const body = new URLSearchParams({ token: document.body.dataset.token, turn_id: turn, run_id: run });
  if (newTab !== undefined) return postInNewTab(url, body);
  if (!(await confirmAction(confirmation, button.textContent))) return;
  showToast("Sending…", "");
  const response = await fetch(url, { method: "POST", body }).catch(() => null);
  const result = await response?.json().catch(() => null);
  showToast(result?.detail ?? "Airflow did not respond, so the result is unknown.", response?.ok ? "success" : "danger");
  refresher.refresh();
});
