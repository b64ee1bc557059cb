// Turns a terminal's output into runs of text, each with a style. Nothing in it can hide other
// text: a carriage return ends a line, and of all the escape sequences only colours have an effect.

export const PLAIN = {};

const COLOURS = ["grey", "red", "green", "yellow", "blue", "magenta", "cyan", undefined];
const FLAGS = { 1: "bold", 3: "italic", 4: "underline" };
const UNSET = { 22: "bold", 23: "italic", 24: "underline", 39: "colour", 49: "background" };
const SEQUENCE = new RegExp(
  [
    /\x1b\[([0-?]*)[ -/]*([@-~]|$)/, // A control sequence, of which the end may be yet to come.
    /\x1b\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)/, // A window's title, or a link's address.
    /\x1b[ -/]*(?:[0-~]|$)/,
  ]
    .map(({ source }) => source)
    .join("|"),
  "g",
);
// Other control characters, and those that change the direction of text.
const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

// `style` is the one in force at the start. The result has the one at the end.
export function parseAnsi(text, style = PLAIN) {
  const runs = [];
  let [from, isAfterReturn, isLineEmpty] = [0, false, true];
  const add = (raw) => {
    // A return breaks the line only between two texts, so "\r\n" and "\n\r" are one break each.
    let shown = "";
    for (const part of raw.split(/([\r\n])/).filter(Boolean)) {
      if (part !== "\r") {
        if (isAfterReturn && !isLineEmpty && part !== "\n") shown += "\n";
        shown += part.replace(UNPRINTABLE, picture);
        isLineEmpty = part === "\n";
      }
      isAfterReturn = part === "\r";
    }
    if (!shown) return;
    const classes = classesOf(style);
    if (runs.at(-1)?.classes === classes) runs.at(-1).text += shown;
    else runs.push({ text: shown, classes });
  };
  for (const match of text.matchAll(SEQUENCE)) {
    add(text.slice(from, match.index));
    from = match.index + match[0].length;
    if (match[2] === "m" && /^[\d;:]*$/.test(match[1])) style = restyled(style, match[1]);
  }
  add(text.slice(from));
  return { runs, style };
}

const picture = (character) => (character < " " ? String.fromCharCode(0x2400 + character.charCodeAt(0)) : "\ufffd");

function classesOf(style) {
  const flags = Object.values(FLAGS).filter((flag) => style[flag]);
  return [style.colour, style.background && `on-${style.background}`, ...flags].filter(Boolean).join(" ");
}

function restyled(before, parameters) {
  let style = { ...before };
  const groups = parameters.split(";");
  for (let index = 0; index < groups.length; index++) {
    const [code, ...own] = groups[index].split(":").map(Number);
    const part = code % 60 < 40 ? "colour" : "background";
    if (code === 0) style = {};
    else if (code in FLAGS) style[FLAGS[code]] = own[0] !== 0;
    else if (code in UNSET) delete style[UNSET[code]];
    else if ([30, 40, 90, 100].includes(code - (code % 10)) && code % 10 < 8) style[part] = COLOURS[code % 10];
    else if ([38, 48, 58].includes(code)) {
      // Its numbers follow after colons, or as parameters of their own.
      const count = Number(groups[index + 1]) === 5 ? 2 : 4;
      const numbers = own.length ? own : groups.slice(index + 1, index + 1 + count).map(Number);
      if (!own.length) index += count;
      if (code !== 58) style[part] = numbers[0] === 5 ? ofPalette(numbers[1]) : nearest(numbers.slice(-3));
    }
  }
  return style;
}

function ofPalette(number) {
  if (number < 16) return COLOURS[number % 8];
  return number < 232 ? nearest([36, 6, 1].map((step) => (Math.floor((number - 16) / step) % 6) * 51)) : "grey";
}

// Any colour becomes one of the page's few, which are known to be readable.
function nearest(channels) {
  const [low, high] = [Math.min(...channels), Math.max(...channels)];
  if (high - low < 40) return high > 200 ? undefined : "grey";
  return COLOURS[channels.reduce((bits, value, place) => bits | ((value > (low + high) / 2) << place), 0)];
}
