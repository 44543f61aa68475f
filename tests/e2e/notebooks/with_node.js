// A notebook server for test_differential.py.

const fs = require("fs");
const library = require("./lib/library");

let notes = fs.readFileSync("data/notes", "utf8");

require("http")
  .createServer((request, response) => {
    const note = request.url.slice(1);
    if (note) fs.appendFileSync("data/notes", note);
    notes += note;
    response.end(JSON.stringify(["CODE-0000", library.VERSION, process.env.SETTING, notes]));
  })
  .listen(process.env.PORT, "127.0.0.1");
