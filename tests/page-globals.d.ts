// Defined by the vendored bundles.
declare const niivue: any;
declare const tus: any;
declare const uPlot: any;
