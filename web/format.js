// Numbers for people. What is unknown is a dash.

/** @typedef {number | null | undefined} Maybe */

/** @param {Maybe} value */
export function number(value, decimals = 0) {
    if (typeof value !== "number" || !Number.isFinite(value)) return "–";
    return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

/** @param {Maybe} value */
export function rate(value) {
    return number(value, value && value < 99.95 ? 1 : 0);
}

/** @param {Maybe} share */
export function percent(share) {
    return typeof share === "number" && Number.isFinite(share) ? `${rate(100 * share)}%` : "–";
}

/** @param {number} value @param {string} noun */
export function count(value, noun) {
    return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} bytes */
export function size(bytes) {
    const power = bytes >= 2 ** 30 ? 3 : bytes >= 2 ** 20 ? 2 : 1;
    return bytes ? `${rate(bytes / 1024 ** power)} ${"KMG"[power - 1]}iB` : "0";
}

/** @param {number} seconds */
export function duration(seconds) {
    if (seconds < 0.9995) return `${number(1000 * seconds)} ms`;
    if (seconds < 59.5) return `${number(seconds, seconds < 9.95 ? 1 : 0)} s`;
    const whole = Math.round(seconds);
    if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
    return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
}
