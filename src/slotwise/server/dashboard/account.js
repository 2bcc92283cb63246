// Signing in by pasting a grant, and signing out.

import { Refusal, get, nowMs } from "./api.js";
import { openDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { duration, sentence } from "./format.js";
import * as session from "./session.js";
import { facts, name, tags } from "./widgets.js";

export function signInForm(signedIn) {
  async function onsubmit(event) {
    event.preventDefault();
    const { grant, problem } = event.target.elements;
    // A grant copied from a terminal may have been wrapped, or have come with its link or its header.
    const text = grant.value.replace(/\s/g, "").replace(/^(.*#grant=|Bearer)/, "");
    problem.textContent = await problemWith(text);
    if (problem.textContent) return;
    session.keep(text);
    signedIn();
  }
  const field = { name: "grant", type: "password", autocomplete: "off", required: true, autofocus: true };
  return h(
    "form.sign-in",
    { onsubmit },
    h(
      "p",
      ["Open the link that ", h("code", "slotwise serve"), " printed, or paste a grant: one from "],
      [
        h("code", "slotwise grant issue"),
        ", or the ",
        h("code", "admin.token"),
        " in the server's data directory.",
      ],
    ),
    h(
      "div.row",
      h("input", { ...field, "aria-label": "Grant", placeholder: "eyJhbGciOi…" }),
      h("button.primary", "Use grant"),
    ),
    h("output.problem", { name: "problem" }),
  );
}

async function problemWith(text) {
  if (!session.claimsOf(text)) return "That is not a grant. A grant is one long word with two dots in it.";
  try {
    await get("v1/status", { limit: 0 }, text);
  } catch (error) {
    // A grant that may not read the queue is still a good one for other views.
    if (!(error instanceof Refusal && error.status === 403)) return sentence(error.message);
  }
  return "";
}

export function openAccount(changed) {
  const claims = session.claimsOf(session.token());
  if (!claims) return openDialog("Sign in", (close) => signInForm(() => (close(), changed())));
  return openDialog("Signed in", (close) => [
    facts(
      ["Subject", name(claims.sub)],
      ["Tenant", name(claims.tenant_id)],
      ["Expires in", duration(claims.exp * 1_000 - nowMs())],
      ["May", tags(claims.capabilities ?? [])],
    ),
    h("footer", h("button", { onclick: () => (session.forget(), close(), changed()) }, "Sign out")),
  ]);
}
