/** Keeps progress bars, `%monitor` and the output of background cells up to date, also after the page was reloaded. */

import { Notification } from '@jupyterlab/apputils';
import { NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage, ServerConnection } from '@jupyterlab/services';

import { Display, DisplayFacts, fetchDisplays } from './api';

type Cell = ReturnType<NonNullable<NotebookPanel['model']>['cells']['get']>;

/** The part of a code cell's model that is needed here. */
interface Outputs {
  length: number;
  get(index: number): { metadata: { parallel_magics?: DisplayFacts } };
  set(index: number, output: object): void;
  add(output: object): void;
  clear(): void;
}

const NOTICE_MS = 10_000;
const told = new Set<string>();

function outputsOf(cell: Cell): Outputs | undefined {
  return (cell as unknown as { outputs?: Outputs }).outputs;
}

/** Puts a display in the place of its older version. One that the notebook was saved without is added to its cell. */
function restore(panel: NotebookPanel, { cell: owner, data, facts }: Display): void {
  const output = { output_type: 'display_data', data, metadata: { parallel_magics: facts } };
  const cells = [...(panel.model?.cells ?? [])];
  for (const outputs of cells.map(outputsOf)) {
    for (let index = 0; outputs && index < outputs.length; index++) {
      const shown = outputs.get(index).metadata.parallel_magics;
      if (shown?.display === facts.display) {
        if (shown.version < facts.version) {
          outputs.set(index, output);
        }
        return;
      }
    }
  }
  const cell = cells.find(each => each.id === owner);
  const outputs = cell && outputsOf(cell);
  outputs?.clear(); // they are from an earlier run
  outputs?.add(output);
}

function tellOfEnd(panel: NotebookPanel, { display, notice, failed }: DisplayFacts): void {
  if (notice && !told.has(display)) {
    told.add(display);
    Notification.emit(`${panel.sessionContext.name}: ${notice}`, failed ? 'error' : 'success', {
      autoClose: NOTICE_MS
    });
  }
}

export function followOutputs(panel: NotebookPanel, settings: ServerConnection.ISettings): void {
  const { sessionContext: session } = panel;
  /** JupyterLab itself updates the outputs that this page has seen arrive. */
  const seen = new Set<string>();

  const catchUp = async () => {
    const kernel = session.session?.kernel;
    await panel.context.ready;
    const displays = kernel ? await fetchDisplays(settings, kernel.id).catch(() => []) : [];
    displays.forEach(display => restore(panel, display));
  };

  session.connectionStatusChanged.connect((_, status) => void (status === 'connected' && catchUp()));
  void session.ready.then(catchUp);
  session.iopubMessage.connect((_, message: KernelMessage.IMessage) => {
    const { data, metadata } = message.content as {
      data: Display['data'];
      metadata?: { parallel_magics?: DisplayFacts };
    };
    const facts = metadata?.parallel_magics;
    if (!facts) {
      return;
    }
    if (message.header.msg_type === 'display_data') {
      seen.add(facts.display);
    } else if (!seen.has(facts.display)) {
      restore(panel, { cell: null, data, facts });
    }
    tellOfEnd(panel, facts);
  });
}
