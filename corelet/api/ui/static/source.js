// Where the allocations come from. A node that has joined servers serves source-joined.js instead.

import { follow, get } from "./api.js";

export const listAllocs = (signal) => get("allocations", { namespace: "*", resources: true }, signal);

// The first reading waits for the stream's opening heartbeat, so that no change is missed.
export function watchChanges(signal, onChange) {
  let isFirst = true;
  return follow("event/stream", { namespace: "*" }, signal, (text) => {
    if (isFirst || text !== "{}\n") onChange();
    isFirst = false;
  });
}
