// Keeps Node from holding random numbers in store, which every copy of a snapshot would hand out again. Each number
// comes from OpenSSL, which reseed.c reseeds, and none is kept while the program waits.
"use strict";

// As node.c found it.
const option = `--require=${__filename}`;
if (process.env.NODE_OPTIONS === option) delete process.env.NODE_OPTIONS;
else if ((process.env.NODE_OPTIONS || "").startsWith(option))
  process.env.NODE_OPTIONS = process.env.NODE_OPTIONS.slice(option.length + 1);

if (process.versions.openssl) {
  const crypto = require("crypto");
  const { randomFillSync, randomInt, randomUUID } = crypto;
  const { queueMicrotask } = globalThis;
  const store = new Uint32Array(4096);
  let left = 0;
  let batch = 0; // it grows while the program keeps drawing

  const draw32 = () => {
    if (left === 0) {
      if (batch === 0) queueMicrotask(() => (left = batch = 0));
      left = batch = Math.min(Math.max(4 * batch, 16), store.length);
      randomFillSync(store, 0, batch);
    }
    return store[--left];
  };
  const draw53 = () => (draw32() >>> 11) * 2 ** 32 + draw32();

  Math.random = function random() {
    return draw53() / 2 ** 53;
  };

  // Node's own function checks the arguments.
  crypto.randomInt = (...given) => {
    const callback = typeof given[given.length - 1] === "function" ? given.pop() : undefined;
    randomInt(...given);
    const [min, max] = given[1] === undefined ? [0, given[0]] : given;
    const range = max - min;
    let number = draw53();
    while (number >= 2 ** 53 - (2 ** 53 % range)) number = draw53();
    const result = min + (number % range);
    return callback ? process.nextTick(callback, undefined, result) : result;
  };

  if (randomUUID) {
    crypto.randomUUID = () => randomUUID({ disableEntropyCache: true });
    if (crypto.webcrypto) Object.getPrototypeOf(crypto.webcrypto).randomUUID = crypto.randomUUID;
  }
}
