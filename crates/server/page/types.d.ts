/** A text file or an image that goes with a message. */
export type Attachment = { name: string; text: string; image?: undefined } | { name: string; image: Blob; text?: undefined };

export interface Question {
  text: string;
  attachments: Attachment[];
}

export interface Reply {
  text: string;
  thinking: string;
  /** Missing until it has ended, and so for good if its tab was closed. `context` means that the context is full. */
  end?: "stop" | "length" | "context" | "stopped" | "failed";
  /** Why it failed. */
  problem?: string;
  model: string;
  placement?: string;
  tokens?: number;
  /** Tokens a second. */
  speed?: number;
  /** The tokens of its prompt and of itself. */
  used?: number;
  context?: number;
}

/** A question and its reply. Editing or regenerating one makes another round with the same parent. */
export interface Round {
  /** The index of the round before it, or -1. */
  parent: number;
  /** How many of the first rounds its model did not see. */
  dropped: number;
  question: Question;
  reply: Reply;
}

/** This is what is stored, so a change to it needs a new version in store.js. */
export interface Conversation {
  id: string;
  /** How often it has been saved. */
  revision: number;
  /** Empty unless the user has given one. */
  name: string;
  /** Milliseconds since 1970. */
  updated: number;
  /** The fields of the form for settings, as they were typed. */
  settings: Record<string, string>;
  draft: Question;
  /** While an earlier message is being edited, this is shown in place of the draft. */
  edit?: Question & { round: number };
  rounds: Round[];
  /** The index of the last round of the version that is shown, or -1. */
  last: number;
}

/** As OpenAI's API has it. */
export interface Message {
  role: string;
  content: string | object[];
}

export interface Request {
  messages: Message[];
  /** By the names of the server's parameters. */
  sampling: Record<string, number>;
  think?: "none" | "low" | "medium" | "high";
}

/** Where replies come from. It puts its own controls in the page's `#choice` and `#panel`. */
export interface Source {
  takesImages: boolean;
  /** The model that would reply now. Throws if there is none. */
  model(): string;
  /** A conversation was opened whose last reply came from this model. */
  prefer(model: string): void;
  /** Fills in `reply` as it comes, and sets its `end` last. An error's message is shown as it is. */
  write(request: Request, reply: Reply, signal: AbortSignal): Promise<void>;
}
