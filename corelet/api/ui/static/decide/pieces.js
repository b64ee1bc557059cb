// Parts of a log. A piece is some bytes of one of its numbered files, and a place is a file and an
// offset in it. A place stays true when rotation deletes a file, unlike an offset in the whole log.

const NEWLINE = 10;

// The log route's frames follow each other with nothing between, and each begins with its data.
export function parseFrames(text) {
  const frames = text.split(/(?=\{"Data":)/).filter(Boolean).map((frame) => JSON.parse(frame));
  return frames.map(({ Data, File, Offset }) => {
    const binary = atob(Data);
    const data = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
    return { file: Number(File.split(".").at(-1)), offset: Offset - data.length, data };
  });
}

export const sizeOf = (pieces) => pieces.reduce((sum, { data }) => sum + data.length, 0);

export const startOf = ([{ file, offset }]) => ({ file, offset });

export function endOf(pieces) {
  const { file, offset, data } = pieces.at(-1);
  return { file, offset: offset + data.length };
}

export const isBefore = (left, right) => (left.file - right.file || left.offset - right.offset) < 0;

// What is before the place, and the rest.
export function splitAt(pieces, place) {
  const [before, after] = [[], []];
  for (const { file, offset, data } of pieces) {
    const cut = file === place.file ? Math.max(place.offset - offset, 0) : file < place.file ? data.length : 0;
    if (cut > 0) before.push({ file, offset, data: data.subarray(0, cut) });
    if (cut < data.length) after.push({ file, offset: offset + cut, data: data.subarray(cut) });
  }
  return [before, after];
}

// The whole lines, and the unfinished one.
export function splitAfterLastLine(pieces) {
  const piece = pieces.findLast(({ data }) => data.includes(NEWLINE));
  if (!piece) return [[], pieces];
  return splitAt(pieces, { file: piece.file, offset: piece.offset + piece.data.lastIndexOf(NEWLINE) + 1 });
}

// Without the line whose start is missing, unless nothing else is there.
export function fromFirstWholeLine(pieces) {
  const piece = pieces.find(({ data }) => data.includes(NEWLINE));
  if (!piece) return pieces;
  const [, rest] = splitAt(pieces, { file: piece.file, offset: piece.offset + piece.data.indexOf(NEWLINE) + 1 });
  return rest.length ? rest : pieces;
}

// A character whose last bytes are yet to come is left out.
export function textOf(pieces) {
  const decoder = new TextDecoder();
  return pieces.map(({ data }) => decoder.decode(data, { stream: true })).join("");
}
