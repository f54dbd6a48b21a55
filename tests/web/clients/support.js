import { setTimeout } from "node:timers/promises";

export const url = process.env.SERVICE_URL;

export async function post(path) {
  const response = await fetch(url + path, { method: "POST" });
  if (!response.ok) throw new Error(`${path}: ${response.status}`);
}

export async function getJson(path) {
  return (await fetch(url + path)).json();
}

export async function waitUntil(predicate) {
  while (!predicate()) await setTimeout(5);
}
