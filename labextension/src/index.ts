import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, IThemeManager } from '@jupyterlab/apputils';
import { IConsoleTracker } from '@jupyterlab/console';
import { INotebookTracker } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';
import { LabIcon } from '@jupyterlab/ui-components';

import { MonitorModel } from './model';
import { followOutputs } from './outputs';
import { Panel } from './panel';
import { StatusItem } from './status';

const PLUGIN = 'parallel-magics:plugin';

const icon = new LabIcon({
  name: 'parallel-magics:icon',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" d="M3 4h11v4H3zm13 0h5v4h-5zM3 10h5v4H3zm7 0h11v4H10zM3 16h14v4H3z"/></svg>`
});

/** When another kind of widget takes the focus, the last notebook or console stays. */
function followActive(
  model: MonitorModel,
  app: JupyterFrontEnd,
  trackers: (INotebookTracker | IConsoleTracker)[]
): void {
  const update = () => {
    const latest = trackers.flatMap(tracker => (tracker.currentWidget ? [tracker.currentWidget] : []));
    const open = latest.filter(widget => !widget.isDisposed);
    const active = open.find(widget => widget === app.shell.currentWidget);
    const kept = open.find(widget => widget.sessionContext === model.session);
    model.follow((active ?? kept ?? open[0])?.sessionContext ?? null);
  };
  trackers.forEach(tracker => tracker.currentChanged.connect(update));
  app.shell.currentChanged?.connect(update);
  void app.restored.then(update);
}

function addCommands(
  app: JupyterFrontEnd,
  model: MonitorModel,
  open: () => void,
  palette: ICommandPalette | null
): void {
  const isEnabled = () => model.kernel !== null;
  const showKernelStack = () => {
    open();
    return model.showStack('kernel');
  };
  const commands = {
    'parallel-magics:open': { label: 'Show Parallel Sidebar', execute: open },
    'parallel-magics:cancel': { label: 'Cancel Parallel Jobs', isEnabled, execute: () => model.cancelAll() },
    'parallel-magics:kernel-stack': { label: "Show the Kernel's Stack", isEnabled, execute: showKernelStack }
  };
  for (const [command, options] of Object.entries(commands)) {
    app.commands.addCommand(command, options);
    palette?.addItem({ command, category: 'Parallel' });
  }
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN,
  description: 'Shows the jobs, workers and GPU memory of the active kernel.',
  autoStart: true,
  optional: [
    INotebookTracker,
    IConsoleTracker,
    ISettingRegistry,
    ICommandPalette,
    IStatusBar,
    IThemeManager,
    ILayoutRestorer
  ],
  activate(
    app: JupyterFrontEnd,
    notebooks: INotebookTracker | null,
    consoles: IConsoleTracker | null,
    registry: ISettingRegistry | null,
    palette: ICommandPalette | null,
    statusBar: IStatusBar | null,
    themes: IThemeManager | null,
    restorer: ILayoutRestorer | null
  ): void {
    const model = new MonitorModel(app.serviceManager.serverSettings);
    const panel = new Panel(model);
    const open = () => app.shell.activateById(panel.id);
    panel.id = 'parallel-magics-panel';
    panel.title.icon = icon;
    panel.title.caption = 'Parallel';
    panel.node.tabIndex = -1;
    panel.node.setAttribute('role', 'region');
    panel.node.setAttribute('aria-label', 'Parallel');
    app.shell.add(panel, 'right', { rank: 300 });
    restorer?.add(panel, panel.id);

    followActive(
      model,
      app,
      [notebooks, consoles].filter(tracker => tracker !== null)
    );
    notebooks?.forEach(notebook => followOutputs(notebook, app.serviceManager.serverSettings));
    notebooks?.widgetAdded.connect((_, notebook) => followOutputs(notebook, app.serviceManager.serverSettings));
    addCommands(app, model, open, palette);
    statusBar?.registerStatusItem(PLUGIN, { item: new StatusItem(model, icon, open), align: 'left', rank: 10 });
    themes?.themeChanged.connect((_, { newValue }) => {
      panel.theme = newValue;
      panel.update();
    });
    void registry?.load(PLUGIN).then(settings => {
      const apply = () => (model.seconds = (settings.get('refreshSeconds').user as number | undefined) ?? null);
      settings.changed.connect(apply);
      apply();
    });
  }
};

export default plugin;
