// Fails a Node.js test process in which the solution calls `process.exit` with status 0.
// Preloaded through NODE_OPTIONS. `envs.sandbox.guard` writes the lists that it reads.
"use strict";

const fs = require("fs");
const path = require("path");

const NESTED_VARIABLE = "CHECK_GUARD_NESTED";
const readList = (name) => fs.readFileSync(path.join(__dirname, name), "utf8").split("\0");

/** Return the entry point as the lists name it: an absolute path, a runner's name, or "inline". */
function resolveEntry() {
  const script = process.argv[1];
  if (!script || script === "-" || process._eval !== undefined) return "inline";
  if (readList("runners").includes(path.basename(script))) return path.basename(script);
  try {
    return require.resolve(script);
  } catch {
    return script;
  }
}

function getStackFrames() {
  const { prepareStackTrace, stackTraceLimit } = Error;
  Object.assign(Error, { prepareStackTrace: (_, frames) => frames, stackTraceLimit: Infinity });
  const frames = new Error().stack;
  Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  return frames.map((frame) => {
    const name = frame.getFileName() || "";
    const file = name.startsWith("file:") ? require("url").fileURLToPath(name) : name;
    // An ES module is not in `require.cache`, and its top-level frame has no function name.
    return { file, isLoading: !(require.cache[file]?.loaded ?? frame.getFunctionName()) };
  });
}

/** Source from standard input is not in `process._eval` until after preloading. */
const isLauncher = () => process._eval !== undefined && !new RegExp(readList("test_pattern")[0]).test(process._eval);

const entry = resolveEntry();
if (readList(process.env[NESTED_VARIABLE] ? "nested_entries" : "entries").includes(entry) && !isLauncher()) {
  process.env[NESTED_VARIABLE] = "1";
  const workspace = readList("workspace")[0] + "/";
  const checkFiles = new Set([entry, ...readList("check_files")]);
  const helpers = new Set(readList("helpers"));
  const isCheck = ({ file }) => checkFiles.has(file) || /(^|\/)\[(eval\d*|stdin)\]$/.test(file);
  const isSolution = (frame, _, frames) =>
    frame.file.startsWith(workspace) &&
    !frame.file.includes("/node_modules/") &&
    !isCheck(frame) &&
    !(helpers.has(frame.file) && !frame.isLoading && frames.some(isCheck));
  const exitProcess = process.reallyExit;
  process.reallyExit = (status) => {
    if (status % 256 || isLauncher() || !getStackFrames().some(isSolution)) return exitProcess(status);
    fs.writeFileSync(path.join(__dirname, "early_exit"), "1");
    return exitProcess(1);
  };
}
