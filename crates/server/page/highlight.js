// Colours comments, strings, numbers, keywords and calls. It knows no grammar, so it also serves for code that is cut short.
import { element } from "./dom.js";

// Each of these ends at the end of the text if nothing closes it, so none is ever tried twice.
const SLASHES = /\/\/.*|\/\*[\s\S]*?(?:\*\/|$)/;
const HASH = /(?<!\S)#.*/;
const DASHES = /--.*/;
const QUOTED = /"(?:\\.|[^"\\\n])*"?|(?<!\w\w)'(?:\\.|[^'\\\n])*'?/;
const TRIPLE = /"""[\s\S]*?(?:"""|$)|'''[\s\S]*?(?:'''|$)/;
const TEMPLATE = /`(?:\\.|[^`\\])*`?/;
/** A lone apostrophe, as in Rust's lifetimes, starts no string. */
const DOUBLE = /"(?:\\.|[^"\\\n])*"?|'(?:\\.[^'\n]{0,9}|[^'\\\n])'/;

const FLOW = "if else for while do break continue return switch case default try catch finally throw true false null";
const CLASSES = `${FLOW} class new this super public private protected static const enum interface extends implements import void`;

/** The names of languages, their comments, their strings, and their keywords. @type {[string, RegExp, RegExp[], string][]} */
const LANGUAGES = [
  ["python py", HASH, [TRIPLE, QUOTED], "and as assert async await break class continue def del elif else except finally for from global if import in is lambda nonlocal not or pass raise return try while with yield True False None"],
  ["javascript js jsx typescript ts tsx", SLASHES, [QUOTED, TEMPLATE], `${CLASSES} as async await export from function in instanceof let of type typeof undefined var yield`],
  ["rust rs", SLASHES, [DOUBLE], "as async await break const continue crate dyn else enum false fn for if impl in let loop match mod move mut pub ref return self Self static struct super trait true type unsafe use where while"],
  ["c h cpp c++ cuda java csharp cs c#", SLASHES, [DOUBLE], `${CLASSES} auto bool boolean char define double final float include int long namespace nullptr override package short sizeof string struct template typedef typename unsigned using var virtual`],
  ["go golang", SLASHES, [DOUBLE, TEMPLATE], `${FLOW} chan const defer func go import interface map nil package range select struct type var`],
  ["kotlin kt swift scala dart php", SLASHES, [TRIPLE, QUOTED], `${CLASSES} def echo foreach fun func function guard in let nil object override struct val var when`],
  ["ruby rb", HASH, [QUOTED], "begin case class def do else elsif end ensure false if in module nil require rescue return self true unless when while yield"],
  ["sh bash zsh shell powershell ps1", HASH, [QUOTED], "case do done elif else esac export fi for foreach function if in local param return then until while"],
  ["dockerfile docker", HASH, [QUOTED], "ADD ARG AS CMD COPY ENTRYPOINT ENV EXPOSE FROM RUN USER VOLUME WORKDIR"],
  ["lua", DASHES, [QUOTED], "and break do else elseif end false for function if in local nil not or repeat return then true until while"],
  ["sql", DASHES, [QUOTED], "all alter and as asc by case create delete desc distinct drop else end exists from group having in index inner insert into is join key left like limit not null on or order primary references select set table then union update values when where with"],
  ["json jsonc css scss", /\/\*[\s\S]*?(?:\*\/|$)|(?<!\S)\/\/.*/, [QUOTED], "true false null"],
  ["yaml yml toml ini", HASH, [QUOTED], "true false null"],
  ["html xml svg vue", /<!--[\s\S]*?(?:-->|$)/, [/(?<==)"[^"]*"?/], ""],
];

const GRAMMARS = new Map(
  LANGUAGES.flatMap(([names, comment, strings, words]) => {
    const kinds = {
      comment: comment.source,
      string: strings.map((string) => string.source).join("|"),
      keyword: words ? `(?<![\\w.-])(?:${words.replaceAll(" ", "|")})\\b` : /(?<=<\/?)[\w:-]+/.source,
      number: /(?<![\w.])\d[\w.]*/.source,
      call: /\b[a-zA-Z_]\w*(?=!?\()/.source,
    };
    const source = Object.entries(kinds).map(([kind, pattern]) => `(?<${kind}>${pattern})`);
    const grammar = new RegExp(source.join("|"), names === "sql" ? "gi" : "g");
    return names.split(" ").map((name) => [name, grammar]);
  }),
);

/** Code in a language that is not known stays plain. @param {string} code @param {string} language */
export function highlighted(code, language) {
  const [grammar, nodes] = [GRAMMARS.get(language.toLowerCase()), /** @type {(Node | string)[]} */ ([])];
  let done = 0;
  for (const { 0: text, index, groups = {} } of grammar ? code.matchAll(grammar) : []) {
    nodes.push(code.slice(done, index), element("span", { class: Object.keys(groups).find((kind) => groups[kind]) }, text));
    done = index + text.length;
  }
  return [...nodes, code.slice(done)];
}
