// The desk's routes. Each function throws if the desk cannot be reached.

export async function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  const response = await fetch(`${path}?${new URLSearchParams(given)}`);
  if (!response.ok) throw new Error(`${path} gave ${response.status}`);
  return response.json();
}

// Returns the last line of the reply, which has a `detail` if something was refused or failed.
export async function post(path, body) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body) });
  return JSON.parse((await response.text()).trim().split("\n").at(-1));
}
