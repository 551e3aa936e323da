// The settings that `moraine launch` gives each agent, as the shell script that its --print shows.
// src/cli/commands/launch_agent.h describes the table, agents.json.

/** @typedef {import("./clients.js").ServerInfo} ServerInfo */
/**
 * @typedef {object} Agent
 * @property {string} title
 * @property {string} api
 * @property {string} about
 * @property {number} min_context
 * @property {string} why
 * @property {Record<string, unknown>} environment
 * @property {unknown[][]} arguments
 * @property {string} [file]
 * @property {unknown} [content]
 * @property {boolean} [keep_file]
 * @property {string[]} [instructions]
 */

const MAX_OUTPUT_TOKENS = 32000;

/**
 * One word of a shell's command. What is no string is written as JSON.
 * @param {unknown} value
 */
export function shell(value) {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    return /^[\w./:@=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/** @param {Record<string, unknown>} variables */
export function exports(variables) {
    return Object.entries(variables)
        .map(([name, value]) => (value === "" ? `unset ${name}` : `export ${name}=${shell(value)}`)).join("\n");
}

/** @param {unknown} tree @param {Record<string, unknown>} values @returns {any} */
function fill(tree, values) {
    if (typeof tree === "string")
        return values[tree.match(/^{{(\w+)}}$/)?.[1] ?? ""] ??
            tree.replace(/{{(\w+)}}/g, (_, name) => String(values[name]));
    if (Array.isArray(tree)) return tree.map((item) => fill(item, values));
    if (!tree || typeof tree !== "object") return tree;
    return Object.fromEntries(Object.entries(tree).map((member) => fill(member, values)));
}

/** @param {string} name @param {Agent} entry @param {ServerInfo} info @param {string} folder for the agent's file */
export function script(name, entry, { root, model, context, key, images }, folder) {
    const file = `${folder}/${entry.file}`;
    /** @type {Agent} */
    const agent = fill(entry, {
        url: root.href.slice(0, -1), key, model, context, folder, file,
        output: Math.min(MAX_OUTPUT_TOKENS, Math.floor(context / 4)),
        quoted_model: JSON.stringify(model),
        quoted_file: JSON.stringify(file),
        modalities: images ? ["text", "image"] : ["text"],
        instructions: entry.instructions?.join("\n"),
    });
    const write = [
        `mkdir -p ${shell(folder)}`,
        `${agent.keep_file ? `test -e ${shell(file)} || ` : ""}cat > ${shell(file)} <<'END'`,
        JSON.stringify(agent.content, null, 2),
        "END",
    ];
    const command = [name, ...agent.arguments.map((flag) => flag.map(shell).join(" "))].join(" \\\n  ");
    return [...(agent.file ? write : []), exports(agent.environment), command].join("\n");
}
